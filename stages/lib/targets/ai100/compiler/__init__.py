"""Writes what the Cloud AI 100 compiler reads, and calls it."""
