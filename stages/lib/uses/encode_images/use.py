"""Defines the encoding of images as a use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stages.errors import InputError
from stages.lib.parts import Part
from stages.lib.runtime.bundle import Bundle
from stages.lib.runtime.options import RunOptions
from stages.lib.uses.generate.parts import tower_part
from stages.lib.uses.protocol import OpenSession
from stages.lib.uses.stateless import StatelessUse
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    import numpy as np

    from stages.lib.probes.arrays import ByProbe
    from stages.lib.probes.comparison import ReferenceRun
    from stages.lib.request import Request
    from stages.lib.uses.encode_images.program import ImageEncoder


class EncodeImages(StatelessUse):
    code = MappingProxyType({"load": Code(), "transform": Code()})

    def model_class(self, config: Any) -> Any:
        from stages.lib.models.architecture import decoder_class

        return decoder_class(config)

    def parts(self, request: "Request") -> list[Part]:
        if request.facts.vision is None:
            raise InputError(
                "model.use=encode_images builds a vision tower, and this build has none. Name a model that "
                "takes images, without model.vision=false. model.vision=true says what a checkpoint lacks."
            )
        return [tower_part(request.facts.vision)]

    def open(
        self, bundle: Bundle, open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "ImageEncoder":
        from stages.lib.uses.encode_images.program import ImageEncoder

        return ImageEncoder(bundle, open_session, progress)

    def record_reference(self, run: "ReferenceRun") -> None:
        from stages.lib.uses.stateless_comparison import record_reference

        record_reference(self, run, self.probes(run.model, run.options.image_sizes))

    def probes(self, model: Path, image_sizes: Sequence[tuple[int, int]] = ()) -> Mapping[str, Any]:
        from stages.lib.uses.encode_images.probes import probes

        return probes(model, image_sizes)

    def expected(self, network: Any, probe: Any) -> "np.ndarray":
        from stages.lib.uses.encode_images.reference import expected

        return expected(network, probe)

    def actual(self, program: Any, probes: Mapping[str, Any]) -> "ByProbe":
        from stages.lib.uses.encode_images.probes import actual

        return actual(program, probes)


USE = EncodeImages()
