"""A scope is where a kernel op is lowered: the main graph, or the function of one kind of layer.

A lowering asks its scope for weights, state and values that all layers share. The main graph supplies them;
in a function, each becomes an argument that the main graph supplies at every call.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from stages.errors import UnsupportedError
from stages.lib.ir.builder import OPSET, GraphBuilder
from stages.lib.ir.data_file import DataFile, Region
from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import weights_file
from stages.lib.ir.scheme_choice import Holds
from stages.lib.ir.state_access import StateAccess
from stages.lib.ir.states import KEYS_AND_VALUES, POSITION_AXIS, State, StateKind
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Shape
from stages.lib.quantize.schemes import FP32, Floats, Scheme

_STATE_KIND = "state_kind"

Lowering = Callable[..., Any]
"""Writes one kernel op as ONNX, from a scope and the op's inputs and attributes. It returns the outputs."""
ChooseScheme = Callable[[Sequence[WeightSpec]], Scheme]
"""See `stages.lib.ir.scheme_choice.SchemeChooser.choose`."""


@dataclass(frozen=True)
class Dialect:
    """What a target makes of kernel ops."""

    kernels: Mapping[str, Lowering]
    """The lowering of each kernel op, by its name. Export refuses a dialect that lacks one."""
    opset: int = OPSET
    """The version of ONNX's operators that the lowerings write."""
    functions: Sequence[Callable[[], ir.Function]] = ()
    """Custom operators. Those that the graph calls are stored in the model."""
    fusions: Sequence[Callable[[ir.Graph], None]] = ()
    """Passes over each kind of layer, before it is lowered."""
    rewrites: Mapping[str, Lowering] = field(default_factory=dict)
    """Replacements for standard operators that a model's own code uses. Each is also given `outputs`."""
    holds: Holds = lambda role, blocks: False
    """Says which quantised weights the lowerings take. The portable lowerings take only floats."""
    floats: Floats = FP32
    """The scheme of the matrices that an integer precision leaves unquantised."""
    state_access: StateAccess = field(default_factory=StateAccess)
    """The operators through which lowerings read and write state."""
    linear_ops: Sequence[str] = ("Linear",)
    """The kernel ops that multiply by a linear layer's matrix, and so by an adapter's too."""


@dataclass(frozen=True)
class GraphOptions:
    """The choices that lowerings consult."""

    choose_scheme: ChooseScheme
    slots: bool
    """Whether rows name their state slot through `batch_index`."""
    forms: Forms = field(default_factory=Forms)
    state_access: StateAccess = field(default_factory=StateAccess)
    """Lowering sets this to the dialect's."""


@dataclass(frozen=True)
class LayerCall:
    """One layer of the model: its number, and the prefix of its parameters' names."""

    index: int
    prefix: str


Supply = Callable[["MainScope", LayerCall], Sequence[ir.Value]]
NO_LAYER = LayerCall(-1, "")


class Scope(GraphBuilder):
    """A graph builder in which a node's input may also be a `WeightSpec`, which becomes a float32 weight."""

    def __init__(self, options: GraphOptions, prefix: str = "") -> None:
        super().__init__(prefix)
        self.options = options

    def supplied(self, key: Hashable, supply: Supply) -> Sequence[ir.Value]:
        """Return values that only the main graph can make. Equal keys stand for equal values."""
        raise NotImplementedError

    def scheme(self, *specs: WeightSpec) -> Scheme:
        """Return the one scheme of a weight, or of several that an operator needs stored alike."""
        return self.options.choose_scheme(specs)

    def value(self, item: Any) -> Any:
        return self.floats(self.weight(item)) if isinstance(item, WeightSpec) else super().value(item)

    def weight(self, spec: WeightSpec) -> Weight:
        """Return a weight with the scheme that is chosen for it."""
        return Weight(spec, self.scheme(spec))

    def parts(self, weight: Weight, *shapes: Shape) -> Sequence[ir.Value]:
        """Return a weight's values, and any scales and zero points. The first few are given `shapes`."""
        return self.supplied(
            (weight, shapes), lambda main, layer: main.operands(_within(weight, layer), shapes)
        )

    def stored_parts(self, weight: Weight) -> Sequence[ir.Value]:
        """Do as `parts` does, but leave the scales in the type in which they are stored."""
        return self.supplied((weight, "stored"), lambda main, layer: main.tensors(_within(weight, layer)))

    def in_column_order(self, x: ir.Value, weight: Weight) -> ir.Value:
        """Return the input of a product with the weight, with its last axis in the weight's stored order."""
        if not weight.is_reordered:
            return x
        order = self.supplied((weight, "order"), lambda main, layer: main.order(_within(weight, layer)))
        reordered: ir.Value = self.Gather(x, *order, axis=-1)
        return reordered

    def floats(self, weight: Weight) -> ir.Value:
        """Return, in float32, a weight that is stored as floats of any width."""
        (whole,) = self.float_parts(weight)
        return whole

    def float_parts(self, weight: Weight) -> Sequence[ir.Value]:
        """Return, in float32, each of the tensors that store a weight as floats."""
        return self.supplied(weight, lambda main, layer: main.widened(_within(weight, layer)))

    def shared(self, compute: Callable[..., ir.Value], *arguments: Hashable) -> ir.Value:
        """Return `compute(main graph, *arguments)`, which is worked out once for all layers."""
        return self.supplied((compute, arguments), lambda main, _: [main.once(compute, *arguments)])[0]


class LayerScope(Scope):
    """The body of a function. It is lowered for one example layer, and called for all that it suits."""

    def __init__(self, main: "MainScope", example: LayerCall, name: str) -> None:
        super().__init__(main.options, f"{name}/")
        self._main, self._example = main, example
        self.arguments: dict[Hashable, tuple[Supply, list[ir.Value]]] = {}
        self.retained: dict[str, ir.Value] = {}
        self._schemes: dict[tuple[WeightSpec, ...], Scheme] = {}

    def scheme(self, *specs: WeightSpec) -> Scheme:
        self._schemes[specs] = self._scheme_in(self._example, specs)
        return self._schemes[specs]

    def suits(self, layer: LayerCall) -> bool:
        """Return whether another layer of this kind has the schemes that the function was lowered for."""
        return all(self._scheme_in(layer, specs) == scheme for specs, scheme in self._schemes.items())

    def _scheme_in(self, layer: LayerCall, specs: Sequence[WeightSpec]) -> Scheme:
        return self._main.scheme(*(spec.within(layer.prefix) for spec in specs))

    def supplied(self, key: Hashable, supply: Supply) -> Sequence[ir.Value]:
        if key not in self.arguments:
            self.arguments[key] = (
                supply,
                [self.input("argument") for _ in supply(self._main, self._example)],
            )
        return self.arguments[key][1]

    def has_input(self, name: str) -> bool:
        """Say whether the main graph has an input of that name."""
        return name in self._main.inputs

    def state(self, state: State, *shape: int | str) -> ir.Value:
        """Return this layer's memory of earlier tokens, which has the given shape in each slot."""
        name, kind = state.name, state.kind
        if name in self.retained:
            raise UnsupportedError(f"This model cannot be built: one of its layers needs {name} twice.")
        return self.supplied(name, lambda main, layer: [main.state(f"{name}.{layer.index}", kind, shape)])[0]

    def retain(self, state: State, value: ir.Value) -> None:
        """Say what the state is after this chunk."""
        self.retained[state.name] = value


class MainScope(Scope):
    """The main graph, which owns the inputs, the states and the weights."""

    def __init__(
        self, options: GraphOptions, inputs: Sequence[ir.Value], data: DataFile, prefix: str = ""
    ) -> None:
        super().__init__(options, prefix)
        self.inputs = {str(value.name): ir.val(value.name, value.dtype, value.shape) for value in inputs}
        self.states: dict[str, ir.Value] = {}
        self.batch_index = ir.val("batch_index", ir.DataType.INT64, ["batch_size", 1])
        self.initializers: dict[Hashable, ir.Value] = {}
        self.data = data
        self._names: set[str] = set()
        self._computed: dict[Hashable, ir.Value] = {}

    def supplied(self, key: Hashable, supply: Supply) -> Sequence[ir.Value]:
        return supply(self, NO_LAYER)

    def once(self, compute: Callable[..., ir.Value], *arguments: Hashable) -> ir.Value:
        if (compute, arguments) not in self._computed:
            self._computed[compute, arguments] = compute(self, *arguments)
        return self._computed[compute, arguments]

    def state(self, name: str, kind: StateKind, shape: Sequence[int | str]) -> ir.Value:
        """Return the graph's input for one layer's state."""
        rows = "full_batch_size" if self.options.slots else "batch_size"
        is_narrow = self.options.forms.fp16_cache and kind in KEYS_AND_VALUES
        dtype = ir.DataType.FLOAT16 if is_narrow else ir.DataType.FLOAT
        value = self.states.setdefault(name, ir.val(name, dtype, [rows, *shape]))
        value.meta[_STATE_KIND] = kind
        return value

    def context_length(self) -> ir.Value:
        """Return the number of positions in the context, as a tensor of shape [1]."""
        cache = next(value for value in self.states.values() if state_kind(value) == "full")
        return self.dim(cache, POSITION_AXIS)

    def tensors(self, weight: Weight, shapes: Sequence[Shape] = ()) -> list[ir.Value]:
        """Place a weight in the data file, and return an initializer for each tensor but its column order."""
        regions = self.data.place(weight)[: -1 if weight.is_reordered else None]
        return [self._initializer(weight, *pair) for pair in itertools.zip_longest(regions, shapes)]

    def order(self, weight: Weight) -> list[ir.Value]:
        return [self._initializer(weight, self.data.place(weight)[-1], None)]

    def _initializer(self, weight: Weight, region: Region, shape: Shape | None) -> ir.Value:
        dims = shape or region.shape
        assert math.prod(dims) == math.prod(region.shape)
        if (key := (region.file, region.offset, dims)) not in self.initializers:
            name, dtype = self._unique(weight.name + region.suffix), ir.DataType.from_numpy(region.dtype)
            tensor = ir.ExternalTensor(
                weights_file(region.file),
                region.offset,
                region.length,
                dtype,
                shape=ir.Shape(dims),
                name=name,
            )
            self.initializers[key] = ir.val(name, const_value=tensor)
        return self.initializers[key]

    def widened(self, weight: Weight) -> list[ir.Value]:
        return [self._in_float32(stored) for stored in self.tensors(weight)]

    def operands(self, weight: Weight, shapes: Sequence[Shape]) -> list[ir.Value]:
        """Return a weight's tensors as lowerings take them, which is with any scales in float32."""
        values, *others = self.tensors(weight, shapes)
        return [values, *map(self._in_float32, others[:1]), *others[1:]]

    def _in_float32(self, stored: ir.Value) -> ir.Value:
        return stored if stored.dtype == ir.DataType.FLOAT else self.once(GraphBuilder.to_float, stored)

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def state_kind(value: ir.Value) -> StateKind | None:
    """Return the kind of state that a graph's input carries, or None if it carries none."""
    kind: StateKind | None = value.meta.get(_STATE_KIND)
    return kind


def _within(weight: Weight, layer: LayerCall) -> Weight:
    return replace(weight, spec=weight.spec.within(layer.prefix))
