"""Builds ONNX from expressions, such as `op.Mul(x, op.Sigmoid(x))`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 17
END = 2**62
"""This bound of a Slice lies past the end of any axis."""


class GraphBuilder:
    """Collects nodes. Numbers, lists and arrays among a node's inputs become constants."""

    def __init__(self, prefix: str = "", serial: Iterator[int] | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix
        self._serial = serial or itertools.count()
        self._constants: dict[tuple[Any, ...], ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.emit, op_type)

    def emit(
        self, op_type: str, *inputs: Any, domain: str = "", outputs: int | None = None, **attrs: Any
    ) -> Any:
        """Add a node and return its one output, or a tuple when `outputs` says how many there are."""
        values = [self.value(item) for item in inputs]
        given = {name: attr for name, attr in attrs.items() if attr is not None}
        name = f"{self._prefix}{op_type}_{next(self._serial)}"
        node = ir.node(op_type, values, given, domain=domain, num_outputs=outputs or 1, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}.{index}"
        self.nodes.append(node)
        return node.outputs[0] if outputs is None else tuple(node.outputs)

    def value(self, item: Any) -> Any:
        """Return the item as a value of the graph. Equal constants share one node."""
        if item is None or isinstance(item, ir.Value):
            return item
        array = np.asarray(item)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.Constant(value=ir.tensor(array))
        return self._constants[key]

    def input(
        self, hint: str, dtype: ir.DataType | None = None, shape: Sequence[int] | None = None
    ) -> ir.Value:
        """Return a uniquely named value, to be an input of a function or a subgraph."""
        return ir.val(f"{self._prefix}{hint}_{next(self._serial)}", dtype, shape)

    def nested(self) -> "GraphBuilder":
        """Return a builder for the body of an If or a Loop, whose names do not clash with this one's."""
        return GraphBuilder(self._prefix, self._serial)

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], name: str = "") -> ir.Graph:
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=name or f"body_{next(self._serial)}")

    def choose(self, condition: ir.Value, *branches: Callable[["GraphBuilder"], Sequence[ir.Value]]) -> Any:
        """Add an If whose two branches give float tensors, and return its outputs."""
        graphs = []
        for branch in branches:
            op = self.nested()
            results = branch(op)
            for result in results:
                result.dtype = ir.DataType.FLOAT
            graphs.append(op.graph([], results))
        return self.If(condition, then_branch=graphs[0], else_branch=graphs[1], outputs=len(results))

    def dim(self, x: ir.Value, axis: int) -> ir.Value:
        """Return the length of an axis, as a tensor of shape [1]."""
        return self.Gather(self.Shape(x), [axis])

    def count(self, length: ir.Value) -> ir.Value:
        """Return 0, 1, ... up to a length that is given as a tensor of shape [1]."""
        return self.Range(0, self.Squeeze(length, [0]), 1)

    def cut(self, x: ir.Value, axis: int, start: int, stop: int = END) -> ir.Value:
        """Return the slice from `start` to `stop` along one axis."""
        return self.Slice(x, [start], [stop], [axis])

    def to_float(self, x: ir.Value) -> ir.Value:
        return self.Cast(x, to=ir.DataType.FLOAT)

    def to_int(self, x: ir.Value) -> ir.Value:
        return self.Cast(x, to=ir.DataType.INT64)

    def at_least(self, x: Any, bound: Any) -> ir.Value:
        """Return the larger of the two, without a Max. A NaN in `x` stays."""
        return self.Where(self.Less(x, bound), bound, x)

    def at_most(self, x: Any, bound: Any) -> ir.Value:
        """Return the smaller of the two, without a Min. A NaN in `x` stays."""
        return self.Where(self.Greater(x, bound), bound, x)

    def silu(self, x: ir.Value) -> ir.Value:
        return self.Mul(x, self.Sigmoid(x))


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attr.value for name, attr in node.attributes.items()}


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array that a Constant node gives, or None for any other value."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Constant":
        return None
    return node.attributes["value"].as_tensor().numpy()
