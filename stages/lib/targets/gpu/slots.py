"""Lets one slot be prefilled alone. WebGPU has no view of a buffer's row, so the slot's state is copied."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.targets.gpu.provider import load, tiny_graph, upload


class SlotStage:
    """Holds one row of each state, and copies a slot into it and back without leaving the device."""

    def __init__(self, states: Mapping[str, Any], dtypes: Mapping[str, str]) -> None:
        whole = {name: np.broadcast_to(np.zeros((), dtypes[name]), x.shape()) for name, x in states.items()}
        rows = {f"{name}.row": state[:1] for name, state in whole.items()}
        slot = {"slot": np.zeros(1, np.int32)}

        def read(op: GraphBuilder, slot: Value, *states: Value) -> list[Value]:
            return [op.Gather(state, slot) for state in states]

        def write(op: GraphBuilder, slot: Value, *both: Value) -> list[Value]:
            pairs = zip(both[: len(states)], both[len(states) :], strict=True)
            return [op.ScatterElements(state, op.Expand(slot, op.Shape(row)), row) for state, row in pairs]

        reader, writer = load(tiny_graph(slot | whole, read)), load(tiny_graph(slot | whole | rows, write))
        self._slot = upload(reader, slot["slot"])
        self._rows = {name: upload(reader, state[:1]) for name, state in whole.items()}
        every, one = list(states.values()), list(self._rows.values())
        self._read = _bound(reader, [self._slot, *every], one)
        self._write = _bound(writer, [self._slot, *every, *one], every)

    @contextmanager
    def holding(self, slot: int) -> Iterator[Mapping[str, Any]]:
        """Give the slot's states as tensors of one row, and put back what is written to them."""
        self._slot.update_inplace(np.array([slot], np.int32))
        self._read()
        yield self._rows
        self._write()


def _bound(session: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Return a function that runs the session from these tensors into those."""
    binding = session.io_binding()
    for port, tensor in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(port.name, tensor)
    for port, tensor in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, tensor)
    return lambda: session.run_with_iobinding(binding)
