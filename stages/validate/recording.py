"""Feeds and reads the ports that validation adds to a graph, while the real generation loop drives it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from stages.lib.probes.outputs import ByProbe
from stages.lib.runtime.session import Session, Tensors
from stages.lib.targets.inspection import CHOSEN, HIDDEN_OUT, PEAK
from stages.validate.trials import Trial


@dataclass
class Recording:
    """Arrays by port and probe, with a row for each token. One program's sessions share this."""

    given: dict[str, ByProbe] = field(default_factory=dict)
    trials: Mapping[int, Trial] = field(default_factory=dict)
    """What each slot is running now."""
    peaks: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _pieces: dict[str, dict[str, list[np.ndarray]]] = field(default_factory=dict)

    def record(self, port: str, probe: str, rows: np.ndarray) -> None:
        self._pieces.setdefault(port, {}).setdefault(probe, []).append(rows)

    def recorded(self) -> dict[str, ByProbe]:
        return {port: {k: np.concatenate(v) for k, v in own.items()} for port, own in self._pieces.items()}


class RecordingSession:
    def __init__(self, session: Session, recording: Recording) -> None:
        self.runner = session.runner
        self._session, self._recording = session, recording

    def run(self, feeds: Tensors, *, give_state: bool = False) -> dict[str, np.ndarray]:
        added = {port: self._spread(arrays, feeds) for port, arrays in self._recording.given.items()}
        outputs = self._session.run({**feeds, **added}, give_state=give_state)
        for port, value in outputs.items():
            if port.startswith(PEAK):
                layer = int(port.split(".")[1])
                self._recording.peaks[layer] = max(self._recording.peaks[layer], float(value))
            elif port.startswith((CHOSEN, HIDDEN_OUT)):
                by_token = value.reshape(*feeds["input_ids"].shape, -1)
                for lane, probe, places in self._lanes(feeds):
                    self._recording.record(port, probe, by_token[lane, : len(places)].copy())
        if HIDDEN_OUT in outputs:
            outputs["logits"] = outputs[HIDDEN_OUT][:, :1, :0]
        return outputs

    def close(self) -> None:
        self._session.close()

    def _spread(self, arrays: ByProbe, feeds: Tensors) -> np.ndarray:
        """This chunk's rows of the arrays. Padding gets -1, which forces no choice."""
        example = next(iter(arrays.values()))
        chunk = np.full((*feeds["input_ids"].shape, *example.shape[1:]), -1, example.dtype)
        for lane, probe, places in self._lanes(feeds):
            chunk[lane, : len(places)] = arrays[probe][places]
        return chunk

    def _lanes(self, feeds: Tensors) -> Iterator[tuple[int, str, np.ndarray]]:
        positions = feeds["position_ids"].reshape(-1, *feeds["input_ids"].shape)[0]
        for lane, places in enumerate(positions):
            if places[0] >= 0:
                slot = int(feeds["batch_index"][lane, 0]) if "batch_index" in feeds else lane
                yield lane, self._recording.trials[slot].name, places[places >= 0]
