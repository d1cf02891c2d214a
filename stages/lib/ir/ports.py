"""Gives a graph's inputs and outputs the order and the names of the AI 100 contract, on every target."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from stages.lib.ir.interface import FEATURES, LOGITS_TO_KEEP, NUM_LOGITS, RETAINED, Port
from stages.lib.ir.paging import LOGIT_TOKENS
from stages.lib.ir.scope import MainScope, state_kind


def contract_ports(
    main: MainScope, results: Sequence[tuple[ir.Value, ir.Value]], retained: Mapping[str, ir.Value]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return the inputs and outputs. `results` pairs each kernel graph output with its lowered value."""
    outputs = [_like(value, source, str(source.name)) for source, value in results]
    if NUM_LOGITS in main.inputs or LOGIT_TOKENS in main.inputs:
        _name_logits_dim(outputs[0], "kept_tokens")
    if LOGITS_TO_KEEP in main.inputs:
        _name_logits_dim(outputs[0], LOGITS_TO_KEEP)
    features = [main.inputs[name] for name in FEATURES if name in main.inputs]
    outputs[1:1] = [_like(main.Identity(value), value, f"{value.name}{RETAINED}") for value in features]
    tag = main.options.forms.context.tag
    for name, state in main.states.items():
        state.name = f"{name}_{tag}" if tag else name
        if name in retained:  # Otherwise an operator updates it in place.
            outputs.append(_like(retained[name], state, state.name + RETAINED))
    slots = [main.batch_index] if main.options.slots else []
    return [*main.inputs.values(), *main.states.values(), *slots], outputs


def describe(value: ir.Value) -> Port:
    """Return what the interface records about one input or output."""
    assert value.name and value.dtype and value.shape is not None
    shape = tuple(dim if isinstance(dim, int) else str(dim.value) for dim in value.shape)
    return Port(value.name, value.dtype.numpy().name, shape, state_kind(value))


def _like(value: ir.Value, model: ir.Value, name: str) -> ir.Value:
    value.name, value.type, value.shape = name, model.type, model.shape
    return value


def _name_logits_dim(logits: ir.Value, symbol: str) -> None:
    assert logits.shape is not None
    logits.shape = ir.Shape([logits.shape[0], symbol, logits.shape[2]])
