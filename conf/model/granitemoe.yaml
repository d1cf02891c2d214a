# A miniature of granitemoe, with random weights
miniature: granitemoe
real_preset: granite_moe_1b
