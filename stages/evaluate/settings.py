"""The `evaluate` section of the config says what a build is measured on, and what it must reach."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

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
    """The build fails if its KL divergence from the original on `evaluate.data` is above this.

    It is in nats per token, and applies to a model that generates.
    """
    max_perplexity: float | None = None
    """The build fails if its perplexity on `evaluate.data` is above this, which is 1 or more."""
    min_top1: float | None = None
    """The build fails unless it makes the original's first choice in this share of cases, from 0 to 1.

    That is the likeliest token, the best document or the likeliest label, on `evaluate.data`.
    """
    min_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """The build fails if a score of `evaluate.tasks` is below its floor here.

    Give each as `evaluate.min_scores.TASK.METRIC=0.4`. It holds under each of the task's filters.
    """
    min_cosine: float | None = None
    """A model that embeds fails if its vectors' mean cosine with the original's is below this.

    It is from 0 to 1, and measured on `evaluate.data`.
    """
    min_neighbours: float | None = None
    """A model that embeds fails unless this share of each text's ten nearest texts stays so.

    It is from 0 to 1, and measured on `evaluate.data`.
    """
    min_order: float | None = None
    """A model that reranks fails unless this share of the pairs of a query's documents keeps its order.

    It is from 0 to 1, and measured on `evaluate.data`.
    """


@dataclass(frozen=True)
class EvaluateSettings(Budgets):
    """These keys measure a build on your own data.

    Evaluation runs in any build that sets `evaluate.data` or `evaluate.tasks`. The keys that start with
    `max_` or `min_`, but for `max_tokens`, are budgets, and null sets none.
    """

    data: str | None = None
    """This is a file of plain text, or of texts or conversations in JSON, JSON Lines, CSV or Parquet."""
    field: str | None = None
    """This field or column of each record is read. Null finds the text or the messages by itself."""
    window: int | None = None
    """A document is cut into windows of this many tokens, which the model reads apart.

    Give 3 or more. Null is `ctx_len`, up to 4096. Figures compare only at equal windows, so set it in a sweep
    over `ctx_len`.
    """
    max_tokens: int | None = None
    """Only the first so many tokens of `evaluate.data` are scored. Null scores all."""
    tasks: tuple[str, ...] = ()
    """These tasks of lm-evaluation-harness are run, which needs the `eval` extra.

    Give names of tasks, groups or tags, or paths of your own task files. A task file can run Python, so use
    only those that you trust.
    """
    include_path: str | None = None
    """This is a folder of your own task files, which `evaluate.tasks` can then name."""
    limit: int | None = None
    """At most this many samples of each task are run. Null runs all."""
    num_fewshot: int | None = None
    """This many examples go before each question of a task. Null is each task's own number."""
    apply_chat_template: bool = False
    """True puts the tasks' prompts through the model's chat template."""
    enable_thinking: bool | None = None
    """Whether a reasoning model thinks before it answers a task. Null leaves that to its chat template.

    It needs `evaluate.apply_chat_template`. A task that scores given answers cannot run inside reasoning.
    """
    think_end_token: str | None = None
    """The text that ends a model's reasoning, such as `</think>`. Only what follows it is scored.

    With null it is the chat template's own, if tasks go through that and thinking is not turned off.
    """
    gen_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """These settings override those of every task that generates, as in `{max_gen_toks: 2048}`."""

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
        if self.enable_thinking is not None and not self.apply_chat_template:
            raise InputError(
                "evaluate.enable_thinking is an argument of the chat template. "
                "Add evaluate.apply_chat_template=true."
            )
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
