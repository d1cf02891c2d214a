"""What the commands in `pipeline.commands` share: parsing, the terminal, and exit statuses."""
