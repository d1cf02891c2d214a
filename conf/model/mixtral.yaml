# A miniature of mixtral, with random weights
miniature: mixtral
real_preset: mistralai/Mixtral-8x7B-v0.1
