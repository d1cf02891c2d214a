"""Finds the nodes that a program must keep in fp32, by running it on the probes one layer at a time."""

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.inputs import Probe, make_probes, probe_pixels
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Tensors
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.vision.tower import compiled_grids, encode_image
from stages.lib.targets.ai100.compiler.inputs import host_graph
from stages.lib.targets.ai100.compiler.node_precision import read_fp32_nodes, write_fp32_nodes
from stages.lib.targets.ai100.precision.losses import Losses
from stages.lib.targets.inspection import HIDDEN_IN, HIDDEN_OUT, WHOLE, Segment, by_layer
from stages.lib.targets.shared import segments
from stages.lib.targets.shared.host import HostSession
from stages.progress import Progress

_PROMPT_TOKENS, _DECODED_TOKENS = 256, 8
"""The most tokens of one text that are prefilled, and that are fed one at a time."""


def keep_lossy_nodes_in_fp32(prepared: Path, model: Path, progress: Progress) -> None:
    """Add the nodes that overflow or lose too much to the program's node precision file."""
    spec = ProgramSpec.read(prepared)
    if spec.part.graph.is_tower:
        runs = _image_runs(spec)
    else:
        runs = (_text_runs if spec.part.graph.keeps_state else _whole_text_runs)(spec, _texts(model))
    path = prepared / host_graph(prepared)
    names, pieces = set(read_fp32_nodes(prepared)), _segments(path, spec)
    with progress.task("Finding the nodes that need fp32", len(pieces)) as advance:
        for segment in pieces:
            graph = ir.load(path)
            segments.cut(graph, segment)
            losses = Losses(graph)
            with closing(HostSession(prepared, RunOptions(), serialised(graph))) as session:
                for feeds in runs:
                    losses.add(outputs := session.run(feeds))
                    if HIDDEN_OUT in outputs:
                        feeds[HIDDEN_IN] = outputs[HIDDEN_OUT].copy()
            names |= losses.fp32_nodes()
            advance(1)
    write_fp32_nodes(prepared, sorted(names))


def _segments(graph: Path, spec: ProgramSpec) -> list[Segment]:
    """Return a segment for each layer, unless the layers cannot be run apart."""
    if not spec.part.graph.keeps_state:
        return [WHOLE]
    model = ir.load(graph)
    pieces = by_layer(len(layer_calls(model.graph)))
    try:
        segments.cut(model, pieces[-1])
    except UnsupportedError:
        return [WHOLE]
    return pieces


class _FeedLog:
    """A session that runs nothing, and keeps what it is fed. No feed depends on an earlier result."""

    runner = "nothing"
    state_on_host = False

    def __init__(self) -> None:
        self.runs: list[dict[str, np.ndarray]] = []

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        self.runs.append(dict(feeds))
        return {"logits": np.zeros((len(feeds.get("input_ids", ())), 1, 0))}

    def read_state(self, names: Collection[str]) -> Tensors:
        return {}

    def write_state(self, states: Tensors) -> None:
        pass

    def forget_state(self) -> None:
        pass

    def close(self) -> None:
        pass


def _texts(model: Path) -> list[Sequence[int]]:
    """Return the tokens of the text probes. Without a tokenizer that works, bytes stand for tokens."""
    facts, codec = ModelFacts.read(model), TextCodec(model)
    try:
        return [probe.token_ids for probe in make_probes(facts, codec.encode, ())]
    except InputError:
        return [probe.token_ids for probe in make_probes(facts, str.encode, ())]


def _text_runs(spec: ProgramSpec, texts: Sequence[Sequence[int]]) -> list[dict[str, np.ndarray]]:
    """Return the feeds that take each text through the specializations that this program has."""
    log = _FeedLog()
    sequences = Sequences(spec, log, log)
    for text in texts:
        if spec.part.prefills:
            sequences.extend({0: Span(text[: min(_PROMPT_TOKENS, sequences.max_length)])})
            sequences.release_all()
        if spec.part.decodes:
            sequences.extend({0: Span(text[: min(_DECODED_TOKENS, sequences.max_length)])}, logits="all")
            sequences.release_all()
    return log.runs


def _whole_text_runs(spec: ProgramSpec, texts: Sequence[Sequence[int]]) -> list[dict[str, np.ndarray]]:
    """Return the feeds of a graph without state, with each text cut or repeated to fill a variant's rows."""
    variants = [symbols for symbols in spec.specializations if symbols["seq_len"] <= _PROMPT_TOKENS]
    symbols = (variants or spec.specializations[:1])[-1]
    feeds = {
        port.name: np.full(port.sized(symbols), port.name.endswith("_mask"), port.dtype)
        for port in spec.interface.inputs
    }
    return [feeds | {"input_ids": np.resize(text, feeds["input_ids"].shape)} for text in texts]


def _image_runs(spec: ProgramSpec) -> list[dict[str, np.ndarray]]:
    """Return the feeds of one image of the smallest size that the tower takes."""
    log, grid = _FeedLog(), min(compiled_grids(spec), key=lambda grid: grid[0] * grid[1])
    assert spec.interface.vision is not None
    (pixels,) = probe_pixels(Probe("image", (), (), (grid,)), spec.interface.vision)
    encode_image(log, spec, pixels, grid)
    return log.runs
