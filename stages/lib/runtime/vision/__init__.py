"""Turns images into the features that a language program reads."""
