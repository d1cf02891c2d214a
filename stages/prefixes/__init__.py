"""The prefixes stage prefills the openings of conversations, so that a server can start from their state."""
