# Qwen3-30B-A3B, at the head of its main branch
source: Qwen/Qwen3-30B-A3B
