"""Builds the inputs of one run of a language program, in which each sequence takes at most one chunk."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from stages.lib.ir.interface import (
    COMP_CTX_LENGTHS,
    FEATURES,
    HEAD_HIDDEN,
    LOGITS_TO_KEEP,
    LOOKAHEAD,
    LORA_IDS,
    NUM_LOGITS,
    PADDING,
    SEQUENCE_LENGTHS,
)
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.spans import TOKEN_AXIS, Span, join_features
from stages.lib.runtime.state.cursor import Cursor

_IMAGES_FROM_START, _NO_IMAGES = np.array([[0]], np.int64), np.array([[-1]], np.int64)
_IDLE = Cursor(), Span(())


class FeedBuilder:
    """Knows which inputs a program has, and the shapes that it was compiled for."""

    def __init__(self, spec: ProgramSpec) -> None:
        assert spec.shapes is not None
        inputs = {port.name: port for port in spec.interface.inputs}
        self.has_num_logits = NUM_LOGITS in inputs
        """Whether a run can give the logits of more than each row's last token."""
        self._hidden_port = inputs.get(HEAD_HIDDEN)
        self._keeps_logits = LOGITS_TO_KEEP in inputs
        self._names_slots = spec.shapes.full_batch_size is not None
        self._slots = spec.shapes.slots
        self.has_mrope = len(inputs["position_ids"].shape) == 3
        """Whether positions come with three more planes, for the time, height and width of image tokens."""
        self._feature_ports = [inputs[name] for name in FEATURES if name in inputs]
        self._symbols, self._static = spec.specializations[0], spec.static_shapes
        self.image_capacity = self._symbols["vision_size"] if self._static and self._feature_ports else None
        """The most image tokens that a row's chunk can have. None means any number."""
        self._read_lengths = partial(spec.context.read_lengths, spec.part)
        self._has_read_length = COMP_CTX_LENGTHS in inputs
        self.has_lengths = SEQUENCE_LENGTHS in inputs
        self._needs_adapters = LORA_IDS in inputs
        self.has_lookahead = LOOKAHEAD in inputs
        # Padding must not look like an image token, or it would take a row of features.
        self._filler = int(spec.interface.vision is not None and spec.interface.vision.image_token_id == 0)

    def padded(
        self, batch: Sequence[int], chunks: Mapping[int, tuple[Cursor, Span]], seq_len: int, num_logits: int
    ) -> dict[str, np.ndarray]:
        """Return the ids and positions of a batch of rows. A row without a chunk is padding."""
        # Lists are quicker than NumPy for the few numbers of a decode step.
        ids, positions = [], []
        for row in batch:
            cursor, chunk = chunks.get(row, _IDLE)
            start, own = cursor.length, chunk.token_ids
            padding = seq_len - len(own)
            ids.append([*own, *[self._filler] * padding])
            positions.append([*range(start, start + len(own)), *[PADDING] * padding])
        feeds = {"input_ids": np.array(ids, np.int64), "position_ids": np.array(positions, np.int64)}
        if self.has_mrope:
            feeds["position_ids"] = planes = np.stack([feeds["position_ids"]] * 4)
            for row, (cursor, chunk) in chunks.items():
                planes[1:, batch.index(row), : len(chunk)] = cursor.rope(chunk)
        if self.has_lookahead:
            feeds[LOOKAHEAD] = np.zeros((len(batch), seq_len), np.int64)
            for row, (_, chunk) in chunks.items():
                feeds[LOOKAHEAD][batch.index(row), : len(chunk)] = chunk.lookahead
        if self._names_slots or len(batch) < self._slots:
            feeds["batch_index"] = np.array([[row] for row in batch], np.int64)
        if self._has_read_length:
            reach = max(map(max, positions))
            length = next(length for length in self._read_lengths(seq_len) if length > reach)
            feeds[COMP_CTX_LENGTHS] = np.zeros(length, np.int64)
        if self.has_lengths:
            lengths = [Cursor.final_length(*chunks.get(row, _IDLE)) for row in batch]
            feeds[SEQUENCE_LENGTHS] = np.array(lengths, np.int64)[:, None]
        adapters = [Cursor.adapter_for(*chunks.get(row, _IDLE)) for row in batch]
        if self._needs_adapters or any(adapters):
            feeds[LORA_IDS] = np.array(adapters, np.int64)[:, None]
        if port := self._hidden_port:
            feeds[HEAD_HIDDEN] = np.zeros((len(batch), seq_len, int(port.shape[-1])), port.dtype)
            for row, (_, chunk) in chunks.items():
                assert chunk.hidden is not None
                feeds[HEAD_HIDDEN][batch.index(row), : len(chunk)] = chunk.hidden
        if self.has_num_logits:
            feeds[NUM_LOGITS] = np.array(num_logits, np.int64)
        if self._keeps_logits:
            feeds[LOGITS_TO_KEEP] = np.zeros((num_logits, 1), np.int64)
        return feeds

    def real_logits(self, row: np.ndarray, count: int) -> np.ndarray:
        """Return those of a row's logits that follow its `count` real tokens."""
        return row[:count] if self._keeps_logits else row[-count:]

    def images(self, chunks: Iterable[Span], *, first_run: bool) -> dict[str, np.ndarray]:
        """Return the features of just these chunks' image tokens, so that no offset is kept between runs.

        A session retains the features that it was fed. A run without images reads none of them, so they are
        left out unless this is the session's first run.
        """
        pieces = [chunk.images.features for chunk in chunks if chunk.images and chunk.images.is_image.any()]
        feeds = {"image_idx": _IMAGES_FROM_START if pieces else _NO_IMAGES}
        if not pieces and not first_run:
            return feeds
        features = join_features(pieces) if pieces else {}
        count = features[FEATURES[0]].shape[TOKEN_AXIS] if features else 1
        symbols = self._symbols | ({} if self._static else {"vision_batch_size": 1, "vision_size": count})
        for port in self._feature_ports:
            shape = port.sized(symbols)
            feeds[port.name] = np.zeros(shape, port.dtype)
            if features:
                feeds[port.name].reshape(*shape[:-3], -1, shape[-1])[..., :count, :] = features[port.name]
        return feeds
