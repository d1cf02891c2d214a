"""The runtime loads programs, and turns prompts into tokens with them."""
