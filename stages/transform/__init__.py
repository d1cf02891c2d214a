"""The transform stage turns a normalised config into a graph of kernel ops that has no weights."""
