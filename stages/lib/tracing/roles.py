"""Tells from a linear layer's name how much rounding its weight can bear."""

import re

from stages.lib.quantize.precision import Role

_ROLES: dict[Role, str] = {
    # Small matrices whose outputs choose experts or tokens, or set a decay or gain, where errors compound.
    "control": r"(gate|router|router\.layer|shared_expert_gate|in_proj_a|in_proj_b|in_proj_ba"
    r"|block_inject_weight|indexer\.weights_proj)\.weight",
    # Small beside the rest, yet at 4 bits it makes a quarter of SmolLM2's KL.
    "sensitive": r"v_proj\.weight",
    "embedding": r"(lm_head|embed_out|embed_tokens|embed_in|wte|word_embeddings)\.weight",
}


def linear_role(parameter: str) -> Role:
    """Return the role of the weight with this name."""
    return next((role for role, name in _ROLES.items() if re.search(rf"(^|\.){name}$", parameter)), "matrix")
