"""The use `generate` continues prompts with a decoder-only language model, which may also see images."""
