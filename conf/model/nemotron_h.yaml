# A miniature of nemotron_h, with random weights
miniature: nemotron_h
real_preset: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
