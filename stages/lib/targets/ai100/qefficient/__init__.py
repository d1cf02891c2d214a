"""Translates the keywords of a call of QEfficient's `compile(...)` into overrides."""
