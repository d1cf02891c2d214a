"""The load stage turns a checkpoint into a normalised config, tokenizer files and an index of tensors."""
