# A miniature of gpt_oss, with random weights
miniature: gpt_oss
