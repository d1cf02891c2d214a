"""Defines embedding as a use."""

from typing import TYPE_CHECKING

from stages.errors import UnsupportedError
from stages.lib.runtime.bundle import Bundle
from stages.lib.runtime.options import RunOptions
from stages.lib.uses.protocol import OpenSession
from stages.lib.uses.shared.settings import Head
from stages.lib.uses.shared.use import TextUse
from stages.progress import Progress

if TYPE_CHECKING:
    import numpy as np

    from stages.lib.uses.embed.program import Embedder


class Embed(TextUse):
    name = "embed"
    gives_scores = False
    measures = ("cosine", "neighbours")

    def check_head(self, head: Head) -> None:
        if not head.pooling:
            raise UnsupportedError("This checkpoint's modules give scores, not vectors. Leave model.use out.")

    def open(
        self, bundle: Bundle, open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "Embedder":
        from stages.lib.uses.embed.program import Embedder

        return Embedder(bundle, open_session, progress)

    def agreement(
        self, actual: "np.ndarray", original: "np.ndarray", queries: "np.ndarray"
    ) -> dict[str, float]:
        from stages.lib.uses.embed.agreement import agreement

        return agreement(actual, original)


USE = Embed()
