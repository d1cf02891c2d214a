"""Reference: unmodified transformers' outputs on the probes."""
