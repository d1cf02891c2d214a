"""Defines generation as a use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stages.lib.parts import Part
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
        config = request.config
        return generation_parts(
            vision, config.speculation.method, disaggregated=config.mode == "disaggregated"
        )

    def companions(self, request: "Request") -> Mapping[str, Sequence[str]]:
        settings = request.config.speculation
        overrides = [f"model={settings.model}", "model.vision=false", "mode=combined"]
        overrides += [f"precision={settings.precision}"] if settings.precision else []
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


USE = Generate()
