# A miniature of mamba2, with random weights
miniature: mamba2
