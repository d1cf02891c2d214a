"""Anthropic's Messages API: its routes, the body of its requests, and its answers and errors."""
