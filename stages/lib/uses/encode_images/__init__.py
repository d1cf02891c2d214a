"""Builds a model's vision tower alone, which turns images into the features that its language half reads."""
