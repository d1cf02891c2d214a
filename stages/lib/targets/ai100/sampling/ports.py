"""Names the ports of a program that samples. All but `KEPT_LOGITS` are QEfficient's."""

NEXT_TOKENS = "next_tokens"
"""The output [batch, 1, 1]. It is -1 for a row whose logits are not finite."""
ANSWERED = "last_accepted_output_tokens"
"""An input like `input_ids`. In a decode step it holds each row's latest token of its answer."""
SETTINGS = {
    "repetition_penalties": "repetition_penalty",
    "presence_penalties": "presence_penalty",
    "temperatures": "temperature",
    "top_ks": "top_k",
    "top_ps": "top_p",
    "min_ps": "min_p",
}
"""The inputs [batch, 1], each with the field of `Sampling` that it holds."""
RANDOM_NUMBERS = "random_numbers"
"""An input [batch, most top-k] of numbers from 0 to 1. Only each row's first is read."""
MASKS = "token_bitmasks"
"""An optional input [batch, vocabulary], which is true for each token that may come next."""
SEEN, SEEN_IN_ANSWER = "past_repetition_penalty_buffer", "past_presence_penalty_buffer"
"""These retained inputs [slots, vocabulary] mark the tokens that each of the two penalties applies to."""
KEPT_LOGITS = "kept_logits"
"""This retained input [slots, vocabulary] takes the latest run's logits, in its first rows.

Only a retained output can be left on the card. So a request that needs logits can have them, and no other
pays for the transfer.
"""
