# Qwen3-VL-30B-A3B-Instruct, at the head of its main branch
source: Qwen/Qwen3-VL-30B-A3B-Instruct
