"""Where artifacts are kept, checked, shared and removed. docs/cache.md describes the format."""
