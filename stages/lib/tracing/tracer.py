"""Runs transformers' own code on meta tensors, and writes down each ATen call as ONNX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from stages.lib.ir.weight_spec import KERNELS
from stages.lib.tracing.operators import OPERATORS, SIZED, OperatorCall
from stages.lib.tracing.trace_graph import MIXES_TOKENS, TraceGraph, UntraceableError, onnx_type

_READS_CONTENTS = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "masked_select"}


class Tracer(TorchDispatchMode):
    """Records the calls on traced tensors. Calls on known tensors alone are run, which folds constants."""

    def __init__(
        self,
        model: torch.nn.Module,
        markers: Mapping[int, str],
        *,
        is_chunked: bool = True,
        is_packed: bool = False,
    ) -> None:
        """The graph may get a sequence one chunk at a time, or several texts end to end in one row."""
        super().__init__()
        self.markers, self.is_chunked, self._is_tokenwise = markers, is_chunked, is_chunked or is_packed
        self.names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            self.names.setdefault(id(tensor), name)
        self.graph = TraceGraph(markers, self.names)
        self._paused = False

    @staticmethod
    def current() -> "Tracer":
        """Return the tracer under which the calling code runs."""
        tracer = _get_current_dispatch_mode()
        assert isinstance(tracer, Tracer)
        return tracer

    @staticmethod
    def is_running() -> bool:
        return isinstance(_get_current_dispatch_mode(), Tracer)

    def marker(self, name: str) -> int:
        """Return the size that stands for the dynamic length of that name."""
        return next(size for size, own in self.markers.items() if own == name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let torch work as usual."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def tensor(
        self, value: ir.Value, shape: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """Return a meta tensor that stands for `value`."""
        with self.paused():
            tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
        self.graph.bind(tensor, value)
        return tensor

    def input(self, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Add an input to the graph, and return the meta tensor that stands for it."""
        value = ir.val(name)
        self.graph.inputs.append(value)
        return self.tensor(value, shape, dtype)

    def port(self, name: str, shape: Sequence[Any], dtype: torch.dtype = torch.float32) -> Any:
        """Add an input that has symbolic dimensions of its own, and that only kernel ops read."""
        self.graph.inputs.append(ir.val(name, onnx_type(dtype), shape))
        return self.graph.inputs[-1]

    def kernel(self, name: str, *inputs: Any, **attrs: Any) -> Any:
        """Add a kernel op, whose inputs are tensors, values or None."""
        with self.paused():
            values = [self.graph.get(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        return self.graph.op.emit(name, *values, domain=KERNELS, **attrs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        leaves = pytree.tree_leaves((args, kwargs))
        traced = any(self.graph.is_traced(x) for x in leaves if isinstance(x, torch.Tensor))
        if not traced and not (
            name in SIZED and any(self.graph.is_dynamic(x) for x in leaves if type(x) is int)
        ):
            known_args, known_kwargs = pytree.tree_map_only(torch.device, _cpu, (args, kwargs))
            return func(*known_args, **known_kwargs)
        if name in _READS_CONTENTS:
            raise UntraceableError("its control flow or shapes depend on the input's values")
        in_place = name.endswith("_") and not name.endswith("__")
        translate = OPERATORS.get(name.strip("_"))
        if translate is None:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise UntraceableError(self._why_not(func, args))
            return result
        meta_args, meta_kwargs = pytree.tree_map(_meta, (args, kwargs))
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        result = func(*meta_args, **meta_kwargs)
        if in_place:
            result = args[0]
        elif args and result is args[0]:
            return result
        outputs = pytree.tree_leaves(result)
        values = translate(OperatorCall(self.graph, outputs, self._is_tokenwise), *args, **kwargs)
        for tensor, value in zip(outputs, [values] if isinstance(values, ir.Value) else values, strict=True):
            (self.graph.write if in_place else self.graph.bind)(tensor, value)
        return result

    def _why_not(self, func: Any, args: Sequence[Any]) -> str:
        """Return why an operator cannot be traced, as a clause for the error."""
        name = func.overloadpacket.__name__
        dim = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)).get("dim")
        sizes = [
            x.shape[dim] for x in args if isinstance(x, torch.Tensor) and x.ndim and isinstance(dim, int)
        ]
        if name == "convolution" or any(map(self.graph.is_dynamic, sizes)):
            return MIXES_TOKENS
        return f"it uses the operator aten::{name}, which has no ONNX form here"


def _cpu(_: torch.device) -> torch.device:
    return torch.device("cpu")


def _meta(item: Any) -> Any:
    if isinstance(item, torch.device):
        return torch.device("meta")
    return item.to("meta") if isinstance(item, torch.Tensor) else item
