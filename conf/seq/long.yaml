# @package _global_
batch_size: 1
prefill_seq_len: 128
ctx_len: 32768
