# @package _global_
# A long context.
batch_size: 1
prefill_seq_len: 128
ctx_len: 32768
