"""Running programs: prompts in, tokens out."""
