"""Transform: a normalised config becomes a weight-free graph over kernel ops."""
