# A miniature of phi3, with random weights
miniature: phi3
real_preset: microsoft/Phi-3-mini-128k-instruct
