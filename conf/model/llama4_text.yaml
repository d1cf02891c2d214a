# A miniature of llama4_text, with random weights
miniature: llama4_text
real_preset: meta-llama/Llama-4-Scout-17B-16E-Instruct
