"""Reads and constrains what a model writes: its reasoning, its JSON and its tool calls."""
