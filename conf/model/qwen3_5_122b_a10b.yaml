# Qwen3.5-122B-A10B, at the head of its main branch
source: Qwen/Qwen3.5-122B-A10B
