"""Chooses each next token from a model's logits."""
