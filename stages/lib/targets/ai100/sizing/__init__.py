"""Calculates a program's memory and work on a card, without building it."""
