"""Feeds and reads the ports that validation adds to a graph, while the real generation loop drives it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from stages.lib.ir.interface import FINAL_HIDDEN, Port
from stages.lib.ir.paging import SLOTS, SPANS
from stages.lib.probes.arrays import ByProbe
from stages.lib.runtime.session import Session, Tensors
from stages.lib.targets.inspection import CHOSEN, HIDDEN_OUT, PEAK


@dataclass
class Recording:
    """Holds arrays by port and probe, with a row for each token. One program's sessions share it."""

    given: dict[str, ByProbe] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    """The name of the probe or passage that each slot is running now."""
    peaks: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _pieces: dict[str, dict[str, list[np.ndarray]]] = field(default_factory=dict)

    def record(self, port: str, probe: str, rows: np.ndarray) -> None:
        """Add the rows of a probe's next tokens."""
        self._pieces.setdefault(port, {}).setdefault(probe, []).append(rows)

    def recorded(self) -> dict[str, ByProbe]:
        """Return all that has been recorded, by port and probe."""
        return {port: {k: np.concatenate(v) for k, v in own.items()} for port, own in self._pieces.items()}


class RecordingSession:
    """Wraps a session, to feed it what a recording gives and to record what it reports."""

    def __init__(self, session: Session, recording: Recording, added_inputs: tuple[Port, ...] = ()) -> None:
        self.runner, self.added_inputs = session.runner, added_inputs
        self.state_on_host, self.pools = session.state_on_host, getattr(session, "pools", ())
        self.device_rows = getattr(session, "device_rows", None)
        self._session, self._recording = session, recording

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        added = {port: self._spread(arrays, feeds) for port, arrays in self._recording.given.items()}
        outputs = self._session.run({**feeds, **added}, fetch_state=fetch_state)
        for port, value in outputs.items():
            if port.startswith(PEAK):
                layer = int(port.split(".")[1])
                self._recording.peaks[layer] = max(self._recording.peaks[layer], float(value))
            elif port.startswith((CHOSEN, HIDDEN_OUT, FINAL_HIDDEN)):
                by_token = value.reshape(*feeds["input_ids"].shape, -1)
                for place, probe, _ in self._rows(feeds):
                    self._recording.record(port, probe, by_token[place].copy())
        if HIDDEN_OUT in outputs:
            outputs["logits"] = outputs[HIDDEN_OUT][:, :1, :0]
        return outputs

    def read_state(self, names: Collection[str]) -> Tensors:
        return self._session.read_state(names)

    def write_state(self, states: Tensors) -> None:
        self._session.write_state(states)

    def forget_state(self) -> None:
        self._session.forget_state()

    def close(self) -> None:
        self._session.close()

    def _spread(self, arrays: ByProbe, feeds: Tensors) -> np.ndarray:
        """Return this chunk's rows of the arrays. Padding gets -1, which forces no choice."""
        example = max(arrays.values(), key=lambda array: array.shape[-1])
        chunk = np.full((*feeds["input_ids"].shape, *example.shape[1:]), -1, example.dtype)
        for place, probe, positions in self._rows(feeds):
            chunk[*place, ..., : arrays[probe].shape[-1]] = arrays[probe][positions]
        return chunk

    def _rows(self, feeds: Tensors) -> Iterator[tuple[tuple[int, slice], str, np.ndarray]]:
        """Yield the row and columns of each sequence's real tokens, with its probe and their positions."""
        positions, names = (
            feeds["position_ids"].reshape(-1, *feeds["input_ids"].shape)[0],
            self._recording.names,
        )
        if self.pools:
            for slot, (first, count, *_) in zip(feeds[SLOTS], feeds[SPANS], strict=True):
                yield (place := (0, slice(first, first + count))), names[slot], positions[place]
            return
        # Where a runner moves slots to other rows of the state, `batch_index` names those rows.
        slots = feeds.get(SLOTS, feeds.get("batch_index", np.arange(len(positions)))).ravel().tolist()
        for row, count in enumerate((positions >= 0).sum(1)):
            if count:
                yield (row, slice(count)), names[slots[row]], positions[row, :count]
