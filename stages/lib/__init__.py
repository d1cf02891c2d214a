"""Libraries that the stages share. None of them imports a stage."""
