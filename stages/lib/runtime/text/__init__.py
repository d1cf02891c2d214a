"""Turns text and conversations into tokens, and tokens back into text."""
