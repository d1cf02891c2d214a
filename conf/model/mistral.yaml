# A miniature of mistral, with random weights
miniature: mistral
real_preset: mistralai/Mistral-7B-v0.1
