"""The schemes in which weights are stored, and the choice among them."""
