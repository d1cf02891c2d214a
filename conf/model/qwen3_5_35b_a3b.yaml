# Qwen3.5-35B-A3B, at the head of its main branch
source: Qwen/Qwen3.5-35B-A3B
