"""These modules decide which actions must run, and run them here, in worker processes or on Ray."""
