"""Defines reranking as a use."""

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

    from stages.lib.uses.rerank.program import Reranker


class Rerank(TextUse):
    name = "rerank"
    reads_pairs = True
    measures = ("top1", "order")

    def check_head(self, head: Head) -> None:
        if head.score_count != 1:
            gives = f"{head.score_count} numbers" if head.score_count else "a vector"
            raise UnsupportedError(
                f"A reranker gives one score for a pair, and this model gives {gives}. Leave model.use out."
            )

    def open(
        self, bundle: Bundle, open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "Reranker":
        from stages.lib.uses.rerank.program import Reranker

        return Reranker(bundle, open_session, progress)

    def agreement(
        self, actual: "np.ndarray", original: "np.ndarray", queries: "np.ndarray"
    ) -> dict[str, float]:
        from stages.lib.uses.rerank.agreement import agreement

        return agreement(actual, original, queries)


USE = Rerank()
