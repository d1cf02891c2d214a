# A miniature of olmo2, with random weights
miniature: olmo2
real_preset: allenai/OLMo-2-0425-1B
