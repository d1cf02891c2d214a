"""Finds the SDK and its cards, and runs a compiled program on them."""
