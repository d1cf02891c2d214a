"""Drives a language program: rows are prefilled in chunks, then advanced a token at a time."""

from collections.abc import Mapping

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import STATES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.rows import TOKEN_AXIS, Features, Grid, Row, image_row, join_features
from stages.lib.runtime.session import Session, Tensors

__all__ = ["Decoder", "Row", "encode_image", "image_row"]

PADDING = -1
FEATURES = ("vision_embeds", "deepstack_features")
IMAGES_FROM_START, NO_IMAGES = np.array([[0]], np.int64), np.array([[-1]], np.int64)


def encode_image(session: Session, spec: ProgramSpec, pixel_values: np.ndarray, grid: Grid) -> Features:
    """Run the vision program on one image."""
    if grid not in compiled_grids(spec):
        raise InputError(f"The vision program has no variant for {grid[0]} x {grid[1]} patches.")
    outputs = session.run({"pixel_values": pixel_values, "image_grid_thw": np.zeros((1, 1, *grid), np.int64)})
    return {name: np.take(outputs[name], 0, TOKEN_AXIS - 1) for name in FEATURES if name in outputs}


def compiled_grids(spec: ProgramSpec) -> list[Grid]:
    return [(symbols["grid_h"], symbols["grid_w"]) for symbols in spec.specializations]


class Decoder:
    """Keeps `slots` rows alive. A slot that a call does not name is padding, and keeps its state.

    `prefill` and `decode` are one session, or two between which the state travels through the host.
    """

    def __init__(self, spec: ProgramSpec, prefill: Session, decode: Session) -> None:
        assert spec.shapes is not None
        self._shapes = spec.shapes
        self.slots = spec.shapes.slots
        self.prefills_singly = spec.shapes.full_batch_size is not None
        """Whether a prefill runs one row, which names its slot, or all the slots together."""
        self._prefill, self._decode = prefill, decode
        self._static: bool = spec.static_shapes
        self._vision = spec.interface.vision
        inputs = {port.name: port for port in spec.interface.inputs}
        self._features = [inputs[name] for name in FEATURES if name in inputs]
        self._symbols = spec.specializations[0]
        self._mrope = len(inputs["position_ids"].shape) == 3
        self._next = np.zeros((4 if self._mrope else 1, self.slots, 1), np.int64)
        """Each slot's next position: in the cache, then in time, height and width."""
        self._in_transit: Tensors = {}
        """State that one session has given out and the next to run has yet to take."""
        self._step_feeds = {"image_idx": NO_IMAGES} if self._features else {}
        if spec.shapes.full_batch_size:
            self._step_feeds["batch_index"] = np.arange(self.slots, dtype=np.int64)[:, None]

    def prefill(self, rows: Mapping[int, Row]) -> dict[int, np.ndarray]:
        """Start the named slots afresh, and give the logits after each one's last token."""
        for slot, row in rows.items():
            self._check(slot, len(row.token_ids))
        self._recall_state(rows)
        batches = [[slot] for slot in rows] if self.prefills_singly else [list(range(self.slots))]
        logits: dict[int, np.ndarray] = {}
        for batch in batches:
            logits |= self._prefill_batch(batch, rows, hand_over=batch is batches[-1])
        return logits

    def step(self, tokens: Mapping[int, int]) -> dict[int, np.ndarray]:
        """Feed one token to each named slot, and give the logits after it."""
        logits = self._step(tokens, give_state=False)["logits"]
        return {slot: logits[slot, 0] for slot in tokens}

    def _step(self, tokens: Mapping[int, int], *, give_state: bool) -> dict[str, np.ndarray]:
        ids = np.zeros((self.slots, 1), np.int64)
        positions = np.full_like(self._next, PADDING)
        for slot, token in tokens.items():
            self._check(slot, self._next[0, slot, 0] + 1)
            ids[slot] = token
            positions[:, slot] = self._next[:, slot]
            self._next[:, slot] += 1
        feeds = self._step_feeds
        if self._in_transit and self._features:
            # A separate decode program reads no features, but has retained none that could stand for them.
            feeds = feeds | self._image_feeds({}, slice(0))
        return self._run(self._decode, ids, positions, feeds, give_state=give_state)

    def _check(self, slot: int, length: int) -> None:
        if not 0 <= slot < self.slots:
            raise InputError(f"The program has {self.slots} slots, so there is no slot {slot}.")
        # The cache's last place takes the writes of padding.
        if not 0 < length < self._shapes.ctx_len:
            raise InputError(f"A row has {length} tokens, and must have 1 to {self._shapes.ctx_len - 1}.")

    def _recall_state(self, starting: Mapping[int, Row]) -> None:
        """Fetch the state from a separate decode program, if it holds rows that must outlive a prefill."""
        others = [slot for slot in range(self.slots) if slot not in starting]
        if self._prefill is not self._decode and not self._in_transit and self._next[0, others].any():
            self._step({}, give_state=True)

    def _prefill_batch(
        self, batch: list[int], rows: Mapping[int, Row], *, hand_over: bool
    ) -> dict[int, np.ndarray]:
        lanes = {lane: rows[slot] for lane, slot in enumerate(batch) if slot in rows}
        ids, positions = self._pad(lanes, len(batch))
        chunk = self._shapes.prefill_seq_len
        logits = {}
        for start in range(0, ids.shape[1], chunk):
            span = slice(start, start + chunk)
            feeds = self._image_feeds(lanes, span) if self._features else {}
            if self.prefills_singly:
                feeds["batch_index"] = np.array([batch], np.int64)
            give_state = hand_over and span.stop >= ids.shape[1] and self._prefill is not self._decode
            outputs = self._run(
                self._prefill, ids[:, span], positions[..., span], feeds, give_state=give_state
            )
            for lane, row in lanes.items():
                if start < len(row.token_ids) <= span.stop:
                    logits[batch[lane]] = outputs["logits"][lane, 0].copy()
        for lane in lanes:
            self._next[0, batch[lane]] = positions[0, lane].max() + 1
            if self._mrope:
                self._next[1:, batch[lane]] = positions[1:, lane].max() + 1
        return logits

    def _pad(self, lanes: Mapping[int, Row], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        length = max((len(row.token_ids) for row in lanes.values()), default=0)
        if self._static:
            length += -length % self._shapes.prefill_seq_len
        # Padding must not look like an image token, or it would take a row of features.
        filler = int(self._vision is not None and self._vision.image_token_id == 0)
        ids = np.full((batch_size, length), filler, np.int64)
        positions = np.full((len(self._next), batch_size, length), PADDING, np.int64)
        for lane, row in lanes.items():
            count = len(row.token_ids)
            ids[lane, :count] = row.token_ids
            positions[:, lane, :count] = np.arange(count)
            if row.rope is not None:
                positions[1:, lane, :count] = row.rope
        return ids, positions

    def _image_feeds(self, lanes: Mapping[int, Row], span: slice) -> dict[str, np.ndarray]:
        """The features of just this chunk's image tokens, so that no place is kept between chunks."""
        pieces = [piece for row in lanes.values() if (piece := self._features_in(row, span)) is not None]
        if any(pieces) and not all(pieces):
            raise InputError("A row without images has an image token beside another row's image.")
        features = join_features(pieces) if any(pieces) else {}
        count = features[FEATURES[0]].shape[TOKEN_AXIS] if features else 1
        symbols = self._symbols | ({} if self._static else {"vision_batch_size": 1, "vision_size": count})
        feeds = {"image_idx": IMAGES_FROM_START if features else NO_IMAGES}
        for port in self._features:
            shape = port.sized(symbols)
            feeds[port.name] = np.zeros(shape, port.dtype)
            if features:
                feeds[port.name].reshape(*shape[:-3], -1, shape[-1])[..., :count, :] = features[port.name]
        return feeds

    def _features_in(self, row: Row, span: slice) -> Features | None:
        """None where the span has no image token."""
        assert self._vision is not None
        is_image = np.asarray(row.token_ids) == self._vision.image_token_id
        first, count = is_image[: span.start].sum(), is_image[span].sum()
        if not count:
            return None
        return {name: value[..., first : first + count, :] for name, value in row.features.items()}

    def _run(
        self, session: Session, ids: np.ndarray, positions: np.ndarray, feeds: Tensors, *, give_state: bool
    ) -> dict[str, np.ndarray]:
        tokens = {
            "input_ids": np.ascontiguousarray(ids),
            "position_ids": np.ascontiguousarray(positions if self._mrope else positions[0]),
        }
        outputs = session.run({**tokens, **feeds, **self._in_transit}, give_state=give_state)
        names = outputs if give_state else ()
        self._in_transit = {name: outputs[name] for name in names if name.startswith(STATES)}
        return outputs
