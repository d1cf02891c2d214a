"""One build's config, with its defaults settled against the target and the model."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

from stages.errors import InputError
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import ModelFacts
from stages.lib.quantize.precision import PRECISIONS
from stages.lib.runtime.options import RunOptions
from stages.lib.settings import Config
from stages.lib.targets import target_module
from stages.lib.targets.compile_options import CompileOptions
from stages.spelling import nearest


@dataclass(frozen=True)
class Request:
    config: Config
    defaulted: frozenset[str]
    known_facts: ModelFacts | None = None
    """None until load has run."""

    def check(self) -> None:
        """Raise whatever is wrong with the request, as far as can be told yet."""
        _ = self.precision, self.shapes, self.run_options
        for part in self.language_parts:
            self.target.resolve(self.config.hw, part)

    @property
    def facts(self) -> ModelFacts:
        assert self.known_facts is not None, "load has not run"
        return self.known_facts

    @property
    def target_name(self) -> str:
        return str(self.config.hw["target"])

    @property
    def target(self) -> ModuleType:
        """The target's `options` module."""
        return target_module(self.target_name, "options")

    @property
    def run_options(self) -> RunOptions:
        options: RunOptions = self.target.run_options(self.config.hw)
        return options

    @cached_property
    def card(self) -> str | None:
        """What would run the programs here. None is the host."""
        card: str | None = self.target.card(self.config.hw)
        return card

    @property
    def language_parts(self) -> tuple[str, ...]:
        return ("prefill", "decode") if self.config.mode == "disaggregated" else ("lang",)

    @property
    def image_sizes(self) -> tuple[tuple[int, int], ...]:
        """Empty for a text-only build."""
        return tuple(sorted(set(self.config.image_sizes))) if self.facts.vision else ()

    @cached_property
    def precision(self) -> str:
        offered: tuple[str, ...] = self.target.TARGET.precisions
        precision = (self.config.precision or offered[0]).strip().lower()
        if precision not in offered:
            guess = f" Did you mean {match}?" if (match := nearest(precision, offered)) else ""
            raise InputError(
                f"precision on {self.target_name} is {' or '.join(offered)}, not {precision!r}.{guess}"
            )
        return precision

    @cached_property
    def shapes(self) -> Shapes:
        config, facts = self.config, self.known_facts
        ctx_len, chunk = config.ctx_len, config.prefill_seq_len
        if facts and facts.max_context and ctx_len > facts.max_context:
            if "ctx_len" not in self.defaulted:
                raise InputError(
                    f"ctx_len is {ctx_len}, but this model supports {facts.max_context} "
                    f"({facts.context_limit_reason}). Give ctx_len={facts.max_context} or less."
                )
            ctx_len = facts.max_context
        if chunk > ctx_len and "prefill_seq_len" not in self.defaulted:
            raise InputError(
                f"prefill_seq_len is {chunk}, above the ctx_len of {ctx_len}. Lower it, or raise ctx_len."
            )
        return Shapes(config.batch_size, min(chunk, ctx_len), ctx_len, config.full_batch_size)

    @property
    def graph_parts(self) -> tuple[str, ...]:
        """The halves of the model that are traced and exported apart."""
        return ("lang", "vision") if self.facts.vision else ("lang",)

    @property
    def program_parts(self) -> tuple[str, ...]:
        """The parts that are compiled apart."""
        return (*self.language_parts, *self.graph_parts[1:])

    def part_precision(self, part: str) -> str:
        return PRECISIONS[self.precision].vision if part == "vision" else self.precision

    def compile_options(self, part: str) -> CompileOptions:
        return CompileOptions(
            target=self.target_name,
            part=part,
            precision=self.part_precision(part),
            hardware=self.target.resolve(self.config.hw, part),
            shapes=None if part == "vision" else self.shapes,
            image_sizes=self.image_sizes,
        )
