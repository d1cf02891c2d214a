# A miniature of qwen3, with random weights
miniature: qwen3
real_preset: Qwen/Qwen3-4B
