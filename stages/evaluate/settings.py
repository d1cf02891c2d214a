"""The `evaluate` section of the config says what a build is measured on, and what it must reach."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields

from stages.errors import InputError

DEFAULT_WINDOW = 4096
"""transformers holds a mask for every pair of a window's tokens, so longer windows must be asked for."""
FIELD_KEY = "evaluate.field"
SHARES = {"min_top1": "top1", "min_cosine": "cosine", "min_neighbours": "neighbours", "min_order": "order"}
"""These budgets are floors between 0 and 1, each on the figure of that name."""
GENERATION_KEYS = ("tasks", "window", "max_kl", "max_perplexity", "min_top1")
_LEAST = {"window": 3, "max_tokens": 1, "limit": 1, "num_fewshot": 0, "max_kl": 0, "max_perplexity": 1}


@dataclass(frozen=True)
class Budgets:
    max_kl: float | None = None
    max_perplexity: float | None = None
    min_top1: float | None = None
    min_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """The least value, by task and then by metric."""
    min_cosine: float | None = None
    min_neighbours: float | None = None
    min_order: float | None = None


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
        for key in SHARES:
            if (value := getattr(self, key)) is not None and not 0 <= value <= 1:
                raise InputError(f"evaluate.{key} is {value:g}. Give a share from 0 to 1, like 0.9.")
        # A budget on something that is not measured would let every build pass.
        for key in ("max_kl", "max_perplexity", *SHARES):
            if getattr(self, key) is not None and not self.data:
                raise InputError(f"evaluate.{key} is a budget on your text. Add evaluate.data=FILE.")
        if self.min_scores and not self.tasks:
            raise InputError("evaluate.min_scores is a budget on tasks. Add evaluate.tasks=[NAME].")

    @property
    def is_asked_for(self) -> bool:
        return bool(self.data or self.tasks)

    def refuse_others(self, known: Collection[str], use: str) -> None:
        """Refuse the keys that mean nothing for a use, since a budget among them would always be met."""
        for key in (*GENERATION_KEYS, *SHARES):
            if key not in known and getattr(self, key) not in (None, ()):
                raise InputError(f"evaluate.{key} does not apply to a model whose use is {use!r}. Remove it.")

    @property
    def budgets(self) -> Budgets:
        return Budgets(**{each.name: getattr(self, each.name) for each in fields(Budgets)})
