"""Guesses an answer's next tokens, so that one run can check several. docs/speculation.md describes it."""
