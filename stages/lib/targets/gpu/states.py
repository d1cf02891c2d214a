"""Holds a program's states on the device, and copies their rows there."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from onnx_ir import Value

from stages.errors import LESS_MEMORY, InputError
from stages.lib.ir.builder import END, GraphBuilder
from stages.lib.ir.interface import Port
from stages.lib.ir.states import POSITION_AXIS
from stages.lib.runtime.session import Tensors
from stages.lib.sizes import format_size
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.adapter import Adapter

_VECTOR = 4
"""The most elements that a shader writes at once."""


class DeviceStates:
    """The `DeviceRows` of a session. A *bank* is as many rows as one binding holds of every state."""

    def __init__(
        self, session: Any, ports: Collection[Port], rows: int, adapter: Adapter, spare_bytes: int
    ) -> None:
        """Each of the `ports` has the shape of one row."""
        self._session, self._ports, self.spare_bytes = session, {p.name: p for p in ports}, spare_bytes
        largest = max(map(row_bytes, ports), default=1)
        if largest > adapter.binding_bytes:
            raise InputError(
                f"One sequence has {format_size(largest)} of state in one tensor, and {adapter.name} can "
                f"bind {format_size(adapter.binding_bytes)}. {LESS_MEMORY}"
            )
        self._rows, self.bank_rows = rows, min(rows, adapter.binding_bytes // largest)
        self._banks = [
            {p.name: provider.upload(session, np.zeros(_shape(p, count), p.dtype)) for p in ports}
            for count in (min(self.bank_rows, rows - first) for first in range(0, rows, self.bank_rows))
        ]
        sizes = {port.name: math.prod(_shape(port, 1)) for port in ports}
        self._odd_sizes = {name: size for name, size in sizes.items() if size % _VECTOR}
        """The elements in a row of each state whose rows are not whole vectors."""
        self._copiers = cache(self._load_copiers)

    @property
    def banks(self) -> int:
        return len(self._banks)

    def leading(self, first: int, count: int) -> dict[str, Any]:
        """Return views of the first `count` rows of the bank that begins at the row `first`."""
        bank, offset = divmod(first, self.bank_rows)
        assert not offset and count <= self.bank_rows
        return {
            name: provider.view(
                self._session, tensor, _shape(self._ports[name], count), self._ports[name].dtype
            )
            for name, tensor in self._banks[bank].items()
        }

    @contextmanager
    def sparing_others(self, first: int, count: int) -> Iterator[None]:
        """Put back the rows after a run's. Shaders write whole vectors, and so past a view of an odd size."""
        spilled = {name: math.ceil(-count * size % _VECTOR / size) for name, size in self._odd_sizes.items()}
        end, names = min(first + self.bank_rows, self._rows), [name for name in spilled if spilled[name]]
        rows = range(first + count, end)[: max(spilled.values(), default=0)]
        kept = {row: self.save(row, names, None) for row in rows}
        try:
            yield
        finally:
            for row, copies in kept.items():
                self.load(row, copies)

    def save(self, row: int, names: Collection[str], length: int | None) -> Mapping[str, Any]:
        bank, at = self._locate(row)
        shapes = {name: list(_shape(self._ports[name], 1)) for name in names if name in bank}
        if not shapes or length == 0:
            return {}
        for shape in shapes.values() if length else ():
            shape[POSITION_AXIS] = length or 0
        bounds = np.array([at, 0]), np.array([at + 1, length or END])
        with provider.using_device("keep a state"):
            reader, _ = self._copiers(tuple(shapes))
            copies = {
                n: provider.allocate(reader, shape, self._ports[n].dtype) for n, shape in shapes.items()
            }
            provider.run(reader, [*bounds, *(bank[name] for name in copies)], list(copies.values()))
        return copies

    def load(self, row: int, copies: Mapping[str, Any]) -> None:
        bank, at = self._locate(row)
        if names := tuple(name for name in bank if name in copies):
            states = [bank[name] for name in names]
            with provider.using_device("restore a state"):
                _, writer = self._copiers(names)
                provider.run(writer, [np.array([at], np.int32), *states, *map(copies.get, names)], states)

    def read(self, names: Collection[str]) -> Tensors:
        """Return copies of whole states on the host."""
        return {
            name: np.concatenate([provider.download(bank[name], port.dtype) for bank in self._banks])
            for name, port in self._ports.items()
            if name in names
        }

    def write(self, states: Tensors) -> None:
        for name, state in states.items():
            for number, bank in enumerate(self._banks):
                bank[name].update_inplace(state[number * self.bank_rows :][: self.bank_rows])

    def close(self) -> None:
        self._banks, self._session = [], None
        self._copiers.cache_clear()

    def _locate(self, row: int) -> tuple[Mapping[str, Any], int]:
        return self._banks[row // self.bank_rows], row % self.bank_rows

    def _load_copiers(self, names: tuple[str, ...]) -> tuple[Any, Any]:
        """Return a session that copies a part of a row out of these states, and one that puts it back."""

        def read(op: GraphBuilder, starts: Value, ends: Value, *states: Value) -> list[Value]:
            return [op.Slice(state, starts, ends, [0, POSITION_AXIS]) for state in states]

        def write(op: GraphBuilder, row: Value, *both: Value) -> list[Value]:
            pairs = zip(both[: len(names)], both[len(names) :], strict=True)
            return [op.ScatterElements(state, op.Expand(row, op.Shape(copy)), copy) for state, copy in pairs]

        states = {name: self._ports[name].dtype for name in names}
        copies = {f"{name}.copy": dtype for name, dtype in states.items()}
        reader = provider.tiny_graph({"starts": "int64", "ends": "int64"} | states, read)
        return provider.load(reader), provider.load(
            provider.tiny_graph({"row": "int32"} | states | copies, write)
        )


def row_bytes(port: Port) -> int:
    return np.dtype(port.dtype).itemsize * math.prod(_shape(port, 1))


def _shape(port: Port, rows: int) -> tuple[int, ...]:
    return rows, *map(int, port.shape)
