"""The use that gives each text a label."""
