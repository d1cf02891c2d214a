"""Load: a checkpoint becomes a normalised config, tokenizer files and an index of its tensors."""
