"""The use that turns each text into a vector."""
