# A miniature of gemma2, with random weights
miniature: gemma2
real_preset: google/gemma-2-2b-it
