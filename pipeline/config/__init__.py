"""From what the user typed to one checked `Config` per build."""
