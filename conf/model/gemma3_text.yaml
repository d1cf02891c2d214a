# A miniature of gemma3_text, with random weights
miniature: gemma3_text
real_preset: google/gemma-3-1b-it
