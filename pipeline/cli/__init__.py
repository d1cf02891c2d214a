"""The commands in `pipeline.commands` share this parsing, terminal output and exit status."""
