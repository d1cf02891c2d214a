# Qwen3.5-397B-A17B, at the head of its main branch
source: Qwen/Qwen3.5-397B-A17B
