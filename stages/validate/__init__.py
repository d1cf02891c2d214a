"""Validate: programs are run on the probes and held against the reference."""
