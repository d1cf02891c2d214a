# A miniature of qwen3_next, with random weights
miniature: qwen3_next
real_preset: Qwen/Qwen3-Next-80B-A3B-Instruct
