# A miniature of granite, with random weights
miniature: granite
real_preset: ibm-granite/granite-3.1-2b-instruct
