# A miniature of llama, with random weights
miniature: llama
real_preset: smollm2_135m
