# A miniature of qwen3_moe, with random weights
miniature: qwen3_moe
real_preset: qwen3_30b_a3b
