# A miniature of falcon_h1, with random weights
miniature: falcon_h1
real_preset: tiiuae/Falcon-H1-0.5B-Instruct
