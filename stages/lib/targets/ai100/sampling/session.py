"""Runs a QPC that has a sampler. To a caller that asks for no draws, it is one that gives logits."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType

import numpy as np

from stages.lib.ir.interface import RETAINED
from stages.lib.runtime.sampling.sampler import DeviceSampler, Draw, Sampler, Sampling
from stages.lib.runtime.session import Tensors
from stages.lib.targets.ai100.sampling import ports
from stages.lib.targets.ai100.session import CardSession

_GREEDY = Sampling()
_KEPT = ports.KEPT_LOGITS + RETAINED


class SamplingSession(CardSession):
    @cached_property
    def sampler(self) -> DeviceSampler:
        shapes = self._program.variants[0]
        return DeviceSampler(shapes[ports.SEEN][1], shapes[ports.RANDOM_NUMBERS][1], ports.MASKS in shapes)

    @cached_property
    def _marked(self) -> dict[int, Sampler]:
        """For each slot, the answer whose tokens the card's penalty buffers hold."""
        return {}

    def start(
        self, feeds: Tensors, *, fetch_state: bool = False, draws: Mapping[int, Draw] = MappingProxyType({})
    ) -> Callable[[], dict[str, np.ndarray]]:
        """Give each row's draw its token. Logits cross the bus only if another row has tokens."""
        self._home.check()
        rows = len(ids := feeds["input_ids"])
        slots = feeds["batch_index"][:, 0].tolist() if "batch_index" in feeds else range(rows)
        busy = np.flatnonzero(feeds["position_ids"].reshape(-1, *ids.shape)[0, :, 0] >= 0).tolist()
        others = [row for row in busy if row not in draws]
        with self._in_use:
            self._state_matters = True
            for row in others:
                self._marked.pop(slots[row], None)
            added = self._settings(ids, draws) | self._buffers({slots[r]: d for r, d in draws.items()})
            run = self._start({**feeds, **added}, self._states * fetch_state, [_KEPT] * bool(others))

        def finish() -> dict[str, np.ndarray]:
            outputs = self._finish(run)
            kept = self._program.finish(run)[_KEPT][:rows] if others else np.empty((rows, 0))
            for row, draw in draws.items():
                draw.token = outputs[ports.NEXT_TOKENS].item(row)
            return outputs | {"logits": kept[:, None].astype(np.float32)}

        return finish

    def _settings(self, ids: np.ndarray, draws: Mapping[int, Draw]) -> dict[str, np.ndarray]:
        rows, sampler = len(ids), self.sampler
        samplings = [draws[row].sampler.sampling if row in draws else _GREEDY for row in range(rows)]
        feeds = {
            name: np.array([[getattr(s, key)] for s in samplings]) for name, key in ports.SETTINGS.items()
        }
        feeds |= {ports.ANSWERED: ids, ports.RANDOM_NUMBERS: np.zeros((rows, sampler.most_top_k))}
        if sampler.takes_masks:
            feeds[ports.MASKS] = np.ones((rows, sampler.vocab_size), bool)
        for row, draw in draws.items():
            feeds[ports.RANDOM_NUMBERS][row] = draw.random
            if draw.allowed is not None:
                feeds[ports.MASKS][row] = draw.allowed
        return feeds

    def _buffers(self, draws: Mapping[int, Draw]) -> dict[str, np.ndarray]:
        """Return the penalty buffers if the card's are out of date. It never sees a reused prefix."""
        penalised = {slot: draw.sampler for slot, draw in draws.items() if draw.sampler.has_penalties}
        if penalised.items() <= self._marked.items():
            return {}
        self._marked.update(penalised)
        seen, in_answer = np.zeros((2, *self._program.variants[0][ports.SEEN]), bool)
        for slot, sampler in self._marked.items():
            seen[slot, sampler.seen], in_answer[slot, list(sampler.answer)] = True, True
        return {ports.SEEN: seen, ports.SEEN_IN_ANSWER: in_answer}

    def _leave_device(self) -> None:
        with self._in_use:
            super()._leave_device()
            self._marked.clear()
