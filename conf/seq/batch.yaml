# @package _global_
batch_size: 4
prefill_seq_len: 128
ctx_len: 4096
