# A miniature of qwen3_vl_moe, with random weights
miniature: qwen3_vl_moe
real_preset: qwen3_vl_30b_a3b
