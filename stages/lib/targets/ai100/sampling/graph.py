"""Appends a sampler to a program's graph, in operators that are known to compile."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.data_file import DataFile
from stages.lib.ir.interface import RETAINED
from stages.lib.ir.ports import describe
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.scope import GraphOptions, MainScope
from stages.lib.quantize.schemes import FP32
from stages.lib.targets.ai100.graph.operators import FP16_MAX
from stages.lib.targets.ai100.sampling import ports
from stages.lib.targets.shared.kernels import tokens
from stages.lib.targets.shared.kernels.arithmetic import exp

_MASKED = -float(FP16_MAX)
_FLOAT, _BOOL, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64


def add_sampler(graph: ir.Graph, spec: ProgramSpec, *, max_top_k: int, takes_masks: bool) -> ProgramSpec:
    """Edit the graph that the compiler gets, and return the spec with the ports that it then has.

    The stored spec stays as it is, since a session hides those ports from the runtime.
    """
    before = {port.name: port for port in (*spec.interface.inputs, *spec.interface.outputs)}
    _Sampler(graph).append(max_top_k, takes_masks=takes_masks)
    # Only the spec knows which ports hold state.
    inputs, outputs = (
        tuple(before.get(str(value.name)) or describe(value) for value in values)
        for values in (graph.inputs, graph.outputs)
    )
    added = [port.name for port in inputs if port.name not in before]
    declared = spec.part.graph
    declared = replace(declared, inputs=(*declared.inputs, *added), outputs=(ports.NEXT_TOKENS,))
    interface = replace(spec.interface, inputs=inputs, outputs=outputs)
    return replace(spec, part=replace(spec.part, graph=declared), interface=interface)


class _Sampler:
    def __init__(self, graph: ir.Graph) -> None:
        inputs = {str(value.name): value for value in graph.inputs}
        options = GraphOptions(lambda _: FP32, slots="batch_index" in inputs)
        self._graph, self._op = graph, MainScope(options, (), DataFile(), "sampler/")
        self._op.inputs, self._op.batch_index = inputs, inputs.get("batch_index", self._op.batch_index)
        self._vocabulary = int(describe(graph.outputs[0]).shape[2])
        self._buffer = ["full_batch_size" if options.slots else "batch_size", self._vocabulary]
        self._rows = self._op.Unsqueeze(self._op.count(self._op.dim(inputs["input_ids"], 0)), [1])

    def append(self, max_top_k: int, *, takes_masks: bool) -> None:
        op = self._op
        given = {
            field: self._input(name, _INT32 if field == "top_k" else _FLOAT, "batch_size", 1)
            for name, field in ports.SETTINGS.items()
        }
        logits = op.Squeeze(self._graph.outputs[0], [1])
        kept = self._input(ports.KEPT_LOGITS, _FLOAT, *self._buffer)
        self._retain(kept, op.ScatterND(kept, self._rows, logits))
        scores = self._penalised(logits, given.pop("repetition_penalty"), given.pop("presence_penalty"))
        if takes_masks:
            scores = op.Where(
                self._input(ports.MASKS, _BOOL, "batch_size", self._vocabulary), scores, _MASKED
            )
        count = min(max_top_k, self._vocabulary)
        random = op.cut(self._input(ports.RANDOM_NUMBERS, _FLOAT, "batch_size", count), 1, 0, 1)
        drawn = _draw(op, scores, count, random, **given)
        token = op.Where(op.Equal(given["temperature"], 0.0), op.ArgMax(scores, axis=1), drawn)
        # A NaN or an infinity anywhere reaches the mean. The scale keeps a finite row's sum within fp16.
        mean = op.ReduceMean(op.Mul(logits, 2.0**-12), axes=[1])
        result = op.Unsqueeze(op.Where(op.Less(op.Mul(mean, mean), 256.0), token, -1), [2])
        result.name, result.dtype, result.shape = ports.NEXT_TOKENS, _INT64, ir.Shape(["batch_size", 1, 1])
        self._graph.extend(op.nodes)
        self._graph.outputs[0] = result

    def _penalised(self, logits: Value, repetition: Value, presence: Value) -> Value:
        op = self._op
        ids, answered = op.inputs["input_ids"], self._input(ports.ANSWERED, _INT64, "batch_size", "seq_len")
        is_step = op.Equal(op.Gather(op.Shape(ids), 1), 1)
        seen = self._marked(ports.SEEN, op.Where(is_step, answered, ids))
        in_answer = self._marked(ports.SEEN_IN_ANSWER, op.Where(is_step, answered, -1))
        lowered = op.Where(op.Less(logits, 0.0), op.Mul(logits, repetition), op.Div(logits, repetition))
        return op.Sub(op.Where(op.Greater(seen, 0.0), lowered, logits), op.Mul(in_answer, presence))

    def _marked(self, name: str, ids: Value) -> Value:
        """Mark the real tokens that are not negative in the rows' buffers, and return those as 0 and 1."""
        op, buffer = self._op, self._input(name, _BOOL, *self._buffer)
        slots = tokens.slots_of(op) or self._rows
        own = op.to_float(op.Gather(buffer, op.Squeeze(slots, [1])))
        own = op.Where(op.Equal(op.once(tokens.first_position), 0), 0.0, own)
        # All other tokens go to one more column, which is cut off again. So no index is out of range.
        ids = op.Where(op.Less(op.once(tokens.positions), 0), -1, ids)
        columns = op.Unsqueeze(op.Where(op.Less(ids, 0), self._vocabulary, ids), [2])
        places = op.Concat(op.Expand(op.Unsqueeze(self._rows, [2]), op.Shape(columns)), columns, axis=2)
        marked = op.ScatterND(op.Pad(own, [0, 0, 0, 1]), places, op.Expand(1.0, op.Shape(ids)))
        marked = op.cut(marked, 1, 0, self._vocabulary)
        self._retain(buffer, op.ScatterND(buffer, slots, op.Greater(marked, 0.0)))
        return marked

    def _input(self, name: str, dtype: ir.DataType, *shape: Any) -> Value:
        self._graph.inputs.append(port := ir.val(name, dtype, shape))
        return port

    def _retain(self, port: Value, new: Value) -> None:
        new.name, new.type, new.shape = f"{port.name}{RETAINED}", port.type, port.shape
        self._graph.outputs.append(new)


def _draw(
    op: GraphBuilder,
    scores: Value,
    count: int,
    random: Value,
    *,
    temperature: Value,
    top_k: Value,
    top_p: Value,
    min_p: Value,
) -> Value:
    """Return the token at which the running sum of the weights passes a random share of their total.

    The least likely candidates come first, since fp16 tells small sums and small numbers apart best.
    """
    values, candidates = op.TopK(scores, [count], axis=-1, outputs=2)
    values, candidates = (op.Gather(x, np.arange(count)[::-1].copy(), axis=1) for x in (values, candidates))
    top_k = op.to_int(top_k)
    least = op.GatherElements(
        values, op.Where(op.Less(top_k, 1), 0, op.at_least(op.Sub(count, top_k), 0)), axis=1
    )
    scale = op.Where(op.Greater(temperature, 0.0), temperature, 1.0)
    weights = exp(op, op.Div(op.Sub(values, op.cut(values, 1, count - 1)), scale))
    weights = op.Where(op.Less(values, least), 0.0, op.Where(op.Greater(values, _MASKED), weights, 0.0))

    def passes(weights: Value, share: Value) -> Value:
        """Return 1 where the running sum is past that share, and for the likeliest token in any case."""
        sums = op.CumSum(weights, 1)
        is_past = op.to_float(op.Greater(sums, op.Mul(op.cut(sums, 1, count - 1), share)))
        return op.Where(np.arange(count) == count - 1, 1.0, is_past)

    weights = op.Where(op.Less(weights, min_p), 0.0, op.Mul(weights, passes(weights, op.Sub(1.0, top_p))))
    # The first that passes is made the only largest, since a device's ArgMax may take any of equal values.
    first = op.ArgMax(op.Mul(passes(weights, random), np.arange(count, 0, -1.0)), axis=1)
    return op.GatherElements(candidates, first, axis=1)
