"""From a config to the nodes that a build needs, each with its key and its place."""
