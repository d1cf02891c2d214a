"""The export stage lowers a graph to a target's dialect, and streams its weights into a file beside it."""
