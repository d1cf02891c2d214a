# @package _global_
# A short context, for quick trials.
batch_size: 1
prefill_seq_len: 32
ctx_len: 512
