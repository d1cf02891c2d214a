"""Defines classification as a use."""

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

    from stages.lib.uses.classify.program import Classifier


class Classify(TextUse):
    name = "classify"

    def check_head(self, head: Head) -> None:
        if head.tokens or not head.score_count:
            raise UnsupportedError(
                "This checkpoint has no classifier's head. Give one that was saved ForSequenceClassification."
            )

    def open(
        self, bundle: Bundle, open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "Classifier":
        from stages.lib.uses.classify.program import Classifier

        return Classifier(bundle, open_session, progress)

    def agreement(
        self, actual: "np.ndarray", original: "np.ndarray", queries: "np.ndarray"
    ) -> dict[str, float]:
        from stages.lib.uses.classify.agreement import agreement

        return agreement(actual, original)


USE = Classify()
