"""Defines generation as a use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stages.errors import InputError
from stages.lib.parts import MOST_TENTATIVE, Part, Speculation
from stages.lib.runtime.bundle import DRAFT, Bundle
from stages.lib.runtime.options import RunOptions
from stages.lib.uses.generate.parts import generation_parts
from stages.lib.uses.protocol import OpenSession, Use
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.probes.comparison import Comparison, ReferenceRun, ValidationRun
    from stages.lib.request import Request
    from stages.lib.runtime.program import Program

_COMPILED_GUESSES = 3
"""With fixed shapes a step pays for every guess that it could check, so by default they are few."""


class Generate(Use):
    generates = True
    code = MappingProxyType(
        {
            "load": Code(),
            "transform": Code(),
            "reference": Code((f"{__package__}.reference",)),
            "validate": Code((f"{__package__}.comparison",)),
        }
    )

    def model_class(self, config: Any) -> Any:
        from stages.lib.models.architecture import decoder_class

        return decoder_class(config)

    def parts(self, request: "Request") -> tuple[Part, ...]:
        vision = request.known_facts.vision if request.known_facts else None
        return generation_parts(
            vision,
            _method(request),
            disaggregated=request.config.mode == "disaggregated",
            has_head=_builds_head(request),
            head_apart=not request.target.runs_draft_head,
            guesses=_guesses(request),
        )

    def companions(self, request: "Request") -> Mapping[str, Sequence[str]]:
        settings = request.config.speculation
        overrides = [f"model={settings.model}", "model.vision=false", "mode=combined"]
        overrides += [f"precision={settings.precision}"] if settings.precision else []
        # A draft drops its own wrong guesses, so its graph needs the same forms.
        overrides += [f"speculation.guesses={guesses}"] if (guesses := _guesses(request)) else []
        return {DRAFT: overrides} if settings.model else {}

    def check_companion(self, name: str, model: Path, companion: Path) -> None:
        from stages.lib.uses.generate.vocabularies import check_same_vocabulary

        if name == DRAFT:
            check_same_vocabulary(model, companion)

    def record_reference(self, run: "ReferenceRun") -> None:
        from stages.lib.uses.generate.reference import record_reference

        record_reference(run)

    def comparison(self, run: "ValidationRun") -> "Comparison":
        from stages.lib.uses.generate.comparison import LogitComparison

        return LogitComparison(run)

    def open(
        self, bundle: Bundle, open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "Program":
        from stages.lib.runtime.program import Program

        return Program(bundle, open_session, progress, options=options)

    def check(self, program: "Program", short_probe: Path, options: RunOptions) -> str:
        from stages.lib.uses.generate.short_probe import check_program

        return check_program(short_probe, program, options)


def _method(request: "Request") -> Speculation:
    """Where shapes are fixed, `auto` never guesses. So there, to name a draft is to ask for it."""
    settings = request.config.speculation
    is_implied = settings.method == "auto" and settings.model and request.target.static_shapes
    return "draft" if is_implied else settings.method


def _guesses(request: "Request") -> int:
    """Return how many guesses a decode step is built to check. By default, `auto` builds for none."""
    asked, method = request.config.speculation.guesses, _method(request)
    if method == "off" or (method == "auto" and not asked):
        return 0
    # A compiled program tells a step from a chunk of a prompt by its length.
    is_static, chunk = request.target.static_shapes, request.shapes.prefill_seq_len
    if (most := chunk - 1 - is_static) < (asked or 1):
        raise InputError(
            f"prefill_seq_len is {chunk}, which leaves no room for the guesses of speculative decoding. "
            f"Give {(asked or 1) + 1 + is_static} or more, or speculation.method=off."
        )
    return asked or min(_COMPILED_GUESSES if is_static else MOST_TENTATIVE, most)


def _builds_head(request: "Request") -> bool:
    """Say whether the checkpoint's draft head is built, or refuse `mtp` where it cannot be."""
    settings, facts = request.config.speculation, request.known_facts
    is_stored = facts is not None and facts.sizes.head_parameters > 0
    if settings.method != "mtp":
        return (
            settings.method == "auto" and not settings.model and is_stored and request.target.runs_draft_head
        )
    if facts is not None and not is_stored:
        raise InputError(
            "speculation.method=mtp needs a whole checkpoint of Qwen3.5 or Qwen3-Next that holds its draft "
            "head, the tensors named mtp.*. Fine-tunes often lose them. Leave the method out."
        )
    return is_stored


USE = Generate()
