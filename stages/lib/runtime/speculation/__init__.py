"""Guesses an answer's next tokens, so that one run can check several. See docs/reference/speculation.md."""
