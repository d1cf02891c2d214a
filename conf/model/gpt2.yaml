# A miniature of gpt2, with random weights
miniature: gpt2
real_preset: distilgpt2
