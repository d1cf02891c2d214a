# @package _global_
# One prompt at a time, in sizes that shrink to what the model supports.
batch_size: 1
prefill_seq_len: 128
ctx_len: 4096
