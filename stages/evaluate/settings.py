"""The `evaluate` section of the config says what a build is measured on, and what it must reach."""

from dataclasses import dataclass, field

from stages.errors import InputError

DEFAULT_WINDOW = 4096
"""transformers holds a mask for every pair of a window's tokens, so longer windows must be asked for."""
FIELD_KEY = "evaluate.field"
_LEAST = {"window": 3, "max_tokens": 1, "limit": 1, "num_fewshot": 0, "max_kl": 0, "max_perplexity": 1}


@dataclass(frozen=True)
class Budgets:
    max_kl: float | None = None
    max_perplexity: float | None = None
    min_top1: float | None = None
    min_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """The least value, by task and then by metric."""


@dataclass(frozen=True)
class EvaluateSettings(Budgets):
    """conf/config.yaml explains these keys."""

    data: str | None = None
    field: str | None = None
    window: int | None = None
    max_tokens: int | None = None
    tasks: tuple[str, ...] = ()
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False

    def __post_init__(self) -> None:
        for key, least in _LEAST.items():
            if (value := getattr(self, key)) is not None and value < least:
                raise InputError(f"evaluate.{key} is {value:g}. Give {least} or more.")
        if self.min_top1 is not None and not 0 <= self.min_top1 <= 1:
            raise InputError(f"evaluate.min_top1 is {self.min_top1:g}. Give a share from 0 to 1, like 0.9.")
        # A budget on something that is not measured would let every build pass.
        for key in ("max_kl", "max_perplexity", "min_top1"):
            if getattr(self, key) is not None and not self.data:
                raise InputError(f"evaluate.{key} is a budget on your text. Add evaluate.data=FILE.")
        if self.min_scores and not self.tasks:
            raise InputError("evaluate.min_scores is a budget on tasks. Add evaluate.tasks=[NAME].")

    @property
    def is_asked_for(self) -> bool:
        return bool(self.data or self.tasks)

    @property
    def budgets(self) -> Budgets:
        return Budgets(self.max_kl, self.max_perplexity, self.min_top1, self.min_scores)
