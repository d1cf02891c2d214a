"""Declares what a checkpoint says of how texts go into its model, and of how rows come out of it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from stages.lib.models.facts import ModelFacts
from stages.records import decode

HEAD_KEY = "text_head"
"""The field of the normalised config that holds the `Head`."""
INPUT_IDS, ATTENTION_MASK, TOKEN_TYPES = "input_ids", "attention_mask", "token_type_ids"
POOLING_MASK = "pooling_mask"
"""An input that marks the tokens to be pooled, for a model that leaves its prompt out of that."""

Task = Literal["feature-extraction", "sequence-classification", "text-generation"]
"""What transformers' model gives: hidden states, the logits of labels, or those of the next token."""
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ScoreActivation = Literal["Identity", "Sigmoid", "Tanh"]
Activation = Literal[ScoreActivation, "ReLU", "GELU", "SiLU"]
"""These are named as in `torch.nn`."""


@dataclass(frozen=True)
class Dense:
    """A linear layer after pooling, whose weights lie in a folder of their own."""

    folder: str
    inputs: int
    outputs: int
    has_bias: bool
    activation: Activation
    has_residual: bool


@dataclass(frozen=True)
class Head:
    """Says how the model's hidden states become one row for each text. It is all that shapes the graph."""

    task: Task
    pooling: tuple[PoolingMode, ...] = ()
    """For hidden states, the ways of pooling whose results are joined."""
    pools_prompt: bool = True
    steps: tuple[Dense | Literal["normalize"], ...] = ()
    """What is then done to each vector, in order."""
    labels: int = 0
    """For a classifier, the number of its logits."""
    tokens: tuple[int, ...] = ()
    """For a language model, the token whose logit is the score, and any whose logit is taken off that."""

    @property
    def score_count(self) -> int | None:
        """The length of a row, or None if that is the width of the pooled hidden states."""
        widths = [step.outputs for step in self.steps if isinstance(step, Dense)]
        return widths[-1] if widths else self.labels or (1 if self.tokens else None)


@dataclass(frozen=True)
class TextSettings:
    """These are the `use_settings` of a model that reads whole texts."""

    head: Head
    max_length: int | None = None
    """The number of tokens at which the checkpoint says to cut a text."""
    cuts_start: bool = False
    lower_case: bool = False
    template: dict[str, Any] | None = field(default=None, hash=False)
    """The chat template's variables, if texts are written out through that template."""
    prompts: dict[str, str] = field(default_factory=dict, hash=False)
    default_prompt: str = ""
    dimensions: int | None = None
    """The number of leading values that are kept of each vector."""
    label_names: tuple[str, ...] = ()
    problem_type: str | None = None
    """transformers' name for what a classifier was trained on, such as `multi_label_classification`."""
    score_activation: ScoreActivation = "Sigmoid"

    @staticmethod
    def of(facts: ModelFacts) -> "TextSettings":
        return decode(TextSettings, facts.use_settings)


def as_json(settings: Head | TextSettings) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps(asdict(settings)))
    return fields
