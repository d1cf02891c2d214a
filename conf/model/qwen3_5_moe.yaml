# A miniature of qwen3_5_moe, with random weights
miniature: qwen3_5_moe
real_preset: qwen3_5_35b_a3b
