"""Runners execute what has been decided: they copy state, build a run's inputs and call the session."""
