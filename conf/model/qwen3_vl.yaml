# A miniature of qwen3_vl, with random weights
miniature: qwen3_vl
real_preset: Qwen/Qwen3-VL-4B-Instruct
