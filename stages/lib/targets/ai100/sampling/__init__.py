"""Samples on the card, so that a decode step returns a token in place of its logits."""
