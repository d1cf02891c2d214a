# A miniature of qwen3_5, with random weights
miniature: qwen3_5
real_preset: Qwen/Qwen3.5-0.8B
