# A miniature of qwen2_5_vl, with random weights
miniature: qwen2_5_vl
real_preset: Qwen/Qwen2.5-VL-3B-Instruct
