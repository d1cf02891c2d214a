# A miniature of qwen4_moe, with random weights
miniature: qwen4_moe
