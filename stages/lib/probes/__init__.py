"""The inputs on which a program is compared with transformers, and transformers' outputs for them."""
