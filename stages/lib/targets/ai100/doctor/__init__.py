"""Checks a machine's SDK and cards for the `doctor` command."""
