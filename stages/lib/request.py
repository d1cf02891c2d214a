"""One build's config, with its defaults settled against the target and the model."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from stages.errors import InputError
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import ModelFacts, image_grids
from stages.lib.parts import Graph, Part
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.options import RunOptions
from stages.lib.settings import MAX_COUNT, Config, SpeculationConfig
from stages.lib.targets import find_target
from stages.lib.targets.compile_options import CompileOptions, VendorCall
from stages.lib.targets.protocol import Kernels, Step, Target
from stages.lib.targets.sizing import Sizing
from stages.lib.uses import DEFAULT_USE, find_use, require_generation, stored_use
from stages.lib.uses.protocol import Use
from stages.records import decode
from stages.spelling import nearest
from stages.tasks import Code

Section = TypeVar("Section")
_CHUNK_STEP, _CONTEXT_STEP = 32, 128
_STATE_KEYS = ("mode", "full_batch_size", "comp_ctx_lengths")


@dataclass(frozen=True)
class Request:
    config: Config
    defaulted: frozenset[str]
    """The keys of `seq` that nobody asked for, and that may therefore shrink."""
    known_facts: ModelFacts | None = None
    """None until load has run."""
    model_folder: Path | None = None
    """What load wrote, if that is on this machine."""

    def check(self) -> None:
        """Raise whatever is wrong with the request, as far as can be told yet."""
        _ = self.precision, self.shapes, self.run_options, self.use
        if self.config.speculation != SpeculationConfig():
            self._check_speculation()
        if self.adapters:
            self._check_adapters()
        if self.known_facts is None and self.use_name != DEFAULT_USE:
            return  # Only the default use can list its parts before the model is known.
        for part in self.parts:
            self.vendor_call(self._unfitted_options(part))
        for key in () if self.stateful_parts else _STATE_KEYS:
            if getattr(self.config, key) != getattr(Config, key):
                raise InputError(f"{key} is set, but the use {self.use_name!r} keeps no state. Remove it.")

    def _check_speculation(self) -> None:
        settings = self.config.speculation
        if settings.method == "off" and not settings.model:
            return
        if not self.use.generates:
            self.require_generation("speculation")

    def _check_adapters(self) -> None:
        self.require_generation("model.adapters")
        if self.target.takes_adapters is None:
            raise InputError(
                f"model.adapters is not supported on {self.target_name}. Merge each adapter into a program "
                "of its own, with model.adapter."
            )

    @property
    def accuracy_remedy(self) -> str:
        """How to make the build more accurate, as the start of a sentence that ends with another choice."""
        if not (self.precision.quantises and self.use.generates):
            return "Choose a wider precision"
        if vars(self.config)["quantize"].calibrates:
            return "Give it more bytes with quantize.max_size, choose a wider precision"
        return "Calibrate it with quantize.calibration=self, choose a wider precision"

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that a request may choose, in the order of their ids."""
        return sorted(self.config.model.adapters)

    @property
    def facts(self) -> ModelFacts:
        assert self.known_facts is not None, "load has not run"
        return self.known_facts

    def facts_of(self, part: Part) -> ModelFacts:
        return self.facts.of_draft_head if part.is_draft_head else self.facts

    def section(self, stage: str, kind: type[Section]) -> Section:
        """Return the section of the config that a stage owns."""
        settings = getattr(self.config, stage)
        assert isinstance(settings, kind), f"stages/{stage} declares other settings"
        return settings

    @property
    def use_name(self) -> str:
        """The use that is named, or else the one that load inferred. Until then it is the default."""
        return self.config.model.use or (self.known_facts.use if self.known_facts else DEFAULT_USE)

    @cached_property
    def use(self) -> Use:
        return (find_use if self.config.model.use else stored_use)(self.use_name)

    def require_generation(self, what: str) -> None:
        require_generation(self.use_name, what)

    def target_code(self, step: Step) -> Code:
        """Return the target's code that one step runs."""
        return self.target.code[step] | self.target_definition

    @property
    def target_definition(self) -> Code:
        """The module that defines the target and its options, without what its methods import."""
        return Code(dispatchers=(type(self.target).__module__,))

    @property
    def target_name(self) -> str:
        return str(self.config.hw["target"])

    @cached_property
    def target(self) -> Target[Any, Any]:
        return find_target(self.target_name)

    @cached_property
    def target_settings(self) -> Any:
        """The config's `hw` section, as an instance of the target's own settings class."""
        return decode(self.target.settings, json.loads(json.dumps(self.config.hw)))  # Tuples become lists.

    @property
    def kernels(self) -> Kernels:
        return self.target.host_kernels(self.run_options)

    @cached_property
    def run_options(self) -> RunOptions:
        return self.target.run_options(self.target_settings)

    @cached_property
    def card(self) -> str | None:
        """The card and driver that would run the programs here. None means the host."""
        return self.target.card(self.target_settings, self.programs)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The programs that are compiled apart."""
        return tuple(self.use.parts(self))

    @property
    def stateful_parts(self) -> list[Part]:
        return [part for part in self.parts if part.holds_sequences]

    @property
    def graphs(self) -> list[Graph]:
        """The pieces of the model that are traced and exported apart."""
        return list(dict.fromkeys(part.graph for part in self.parts))

    @cached_property
    def programs(self) -> list[CompileOptions[Any]]:
        """The options for preparing each part."""
        return [self._compile_options(part) for part in self.parts]

    @property
    def image_sizes(self) -> tuple[tuple[int, int], ...]:
        """Empty for a text-only build."""
        return tuple(sorted(set(self.config.image_sizes))) if self.facts.vision else ()

    @cached_property
    def precision(self) -> Precision:
        offered = self.target.precisions_for(self.target_settings)
        precision = (self.config.precision or offered[0]).strip().lower()
        if precision not in offered:
            guess = f" Did you mean {match}?" if (match := nearest(precision, offered)) else ""
            raise InputError(
                f"precision on {self.target_name} is {' or '.join(offered)}, not {precision!r}.{guess}"
            )
        return Precision(precision)

    def precision_of(self, graph: Graph) -> Precision:
        """Return the precision of a graph's programs."""
        if graph.is_quantised:
            return self.precision
        return self.target.precisions[0] if self.precision.quantises else self.precision.exported_as

    @cached_property
    def shapes(self) -> Shapes:
        config, facts = self.config, self.known_facts
        ctx_len = self._longest_context() if config.ctx_len == "auto" else config.ctx_len
        rows = self._most_rows() if config.full_batch_size == "auto" else config.full_batch_size
        chunk = config.prefill_seq_len
        if facts and facts.max_context and ctx_len > facts.max_context:
            if "ctx_len" not in self.defaulted:
                facts.check_context(ctx_len)
            ctx_len = facts.max_context
        if chunk > ctx_len and "prefill_seq_len" not in self.defaulted:
            raise InputError(
                f"prefill_seq_len is {chunk}, above the ctx_len of {ctx_len}. Lower it, or raise ctx_len."
            )
        if config.kv_cache_batch_size and not self.target.takes_batch_index:
            raise InputError(
                f"kv_cache_batch_size is not supported on {self.target_name}, where hw.state_memory holds "
                "the prefixes. Remove it."
            )
        vision = facts.vision if facts else None
        if vision and vision.lookahead and self.target.static_shapes and "prefill_seq_len" in self.defaulted:
            # Tokens that attend to each other must fit one chunk.
            image = max(map(vision.tokens, image_grids(config.image_sizes, vision)))
            chunk = max(chunk, image + -image % _CHUNK_STEP + chunk * vision.attends_across_prompt)
        chunk = min(chunk, ctx_len, self.target.longest_chunk or chunk)
        return Shapes(config.batch_size, chunk, ctx_len, rows, config.kv_cache_batch_size)

    def _longest_context(self) -> int:
        """Until the model is known, this is the longest that any could have."""
        if self.known_facts is None:
            return MAX_COUNT
        limit = min(self.facts.max_context or MAX_COUNT, MAX_COUNT)
        shorter = range(self.config.prefill_seq_len // _CONTEXT_STEP + 1, -(-limit // _CONTEXT_STEP))
        return self._largest_that_fits("ctx_len", [*(count * _CONTEXT_STEP for count in shorter), limit])

    def _most_rows(self) -> int:
        if self.known_facts is None:
            return 1
        most = self.config.kv_cache_batch_size or MAX_COUNT
        return self._largest_that_fits("full_batch_size", range(1, most + 1))

    def _largest_that_fits(self, key: str, values: Sequence[int]) -> int:
        """Return the last of these rising values at which all programs with state fit, or else the first."""

        def is_too_large(value: int) -> bool:
            change: dict[str, Any] = {key: value}
            tried = replace(self, config=replace(self.config, **change))
            stateful = {part.name for part in tried.parts if part.graph.keeps_state}
            if not (sizings := [sizing for sizing in tried.sizings if sizing.part in stateful]) or any(
                sizing.capacity_bytes is None for sizing in sizings
            ):
                raise InputError(
                    f"{key}=auto fills a card's memory with state, which this build on {self.target_name} "
                    "has no figures for. Give a number."
                )
            return not all(sizing.fits for sizing in sizings)

        return values[max(bisect_left(values, True, key=is_too_large) - 1, 0)]

    def _compile_options(self, part: Part) -> CompileOptions[Any]:
        readers = (other for other in self.parts if other.graph == part.graph and other.decodes)
        reader = next(readers, None) if part.prefills and not part.decodes else None
        options = replace(
            self._unfitted_options(part),
            image_sizes=self.image_sizes,
            comp_ctx_lengths=self.config.comp_ctx_lengths,
            decode_hardware=self._compile_options(reader).hardware if reader else None,
        )
        options = replace(options, hardware=self.target.fitted(self.facts_of(part), options))
        return replace(options, forms=self.target.forms(self.facts_of(part), options))

    def _unfitted_options(self, part: Part) -> CompileOptions[Any]:
        """Return those of a part's options that do not depend on the model."""
        hardware = self.target.hardware(self.target_settings, part)
        shapes = self.shapes if part.graph.keeps_state else None
        return CompileOptions(self.target_name, part, self.precision_of(part.graph), hardware, shapes)

    @property
    def sizings(self) -> list[Sizing]:
        """What the target calculates of each program. This is empty where programs run on the host."""
        found = (self.target.sizing(self.facts_of(options.part), options) for options in self.programs)
        return [sizing for sizing in found if sizing]

    @property
    def form_notes(self) -> list[str]:
        """Sentences on the forms and devices that were chosen for the programs."""
        notes = [note for options in self.programs if options.forms for note in options.forms.notes]
        for key in (key for key in ("ctx_len", "full_batch_size") if getattr(self.config, key) == "auto"):
            notes.append(f"{key}=auto takes {getattr(self.shapes, key)}, by the calculated memory.")
        return list(dict.fromkeys(notes + [note for sizing in self.sizings for note in sizing.notes]))

    def vendor_call(self, options: CompileOptions[Any]) -> VendorCall | None:
        """Describe the call of the vendor's compiler for a program. None means that there is none to make."""
        return self.target.vendor_call(self.target_settings, options)
