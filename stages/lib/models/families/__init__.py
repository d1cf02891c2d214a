"""What is known of model families beyond their code in transformers. A type with no entry is still tried."""

from stages.lib.models.families import decoders, mamba, others, qwen, towers
from stages.lib.models.families.family import Family

FAMILIES: dict[str, Family] = (
    decoders.FAMILIES | mamba.FAMILIES | others.FAMILIES | qwen.FAMILIES | towers.FAMILIES
)


def family_of(model_type: str) -> Family:
    """Return the family of a model type, or the defaults if it has no entry."""
    return FAMILIES.get(model_type, Family())
