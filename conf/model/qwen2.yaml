# A miniature of qwen2, with random weights
miniature: qwen2
real_preset: Qwen/Qwen2.5-7B-Instruct
