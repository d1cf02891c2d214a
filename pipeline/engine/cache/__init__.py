"""The cache holds artifacts by their content, and records which recipe gave which artifact."""
