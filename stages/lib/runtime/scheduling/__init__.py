"""Decides which requests run next, and turns the logits of their runs into answers."""
