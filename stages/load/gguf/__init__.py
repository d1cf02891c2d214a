"""Reads a GGUF checkpoint as the config, tokenizer and tensors from which llama.cpp converted it."""
