# @package _global_
# Four prompts at once.
batch_size: 4
prefill_seq_len: 128
ctx_len: 4096
