"""The reference stage records unmodified transformers' outputs on the probes."""
