"""Gives linear layers the inputs through which adapters are attached later, by cpu/attaching.py."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.ir.interface import LORA_IDS
from stages.lib.ir.scope import LayerCall, LayerScope, MainScope, Scope
from stages.lib.ir.weights import Weight
from stages.lib.targets.cpu.attaching import FACTORS, UPDATES

_DEFAULTS: dict[str, np.ndarray] = {
    LORA_IDS: np.zeros((0, 0), np.int64),
    UPDATES: np.zeros((0, 0, 0, 0), np.int64),
    FACTORS: np.zeros(0, np.uint8),
}
"""These make the inputs optional, so a program without adapters is fed none of them."""


class AdapterInputs:
    """Numbers the matrices as their layers are called."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def of(self, op: Scope, weight: Weight) -> Sequence[ir.Value]:
        """Return a linear layer's last inputs. One with reordered columns would need its factors alike."""
        if not isinstance(op, LayerScope) or weight.is_reordered:
            return ()

        def number(main: MainScope, layer: LayerCall) -> list[ir.Value]:
            name = weight.spec.within(layer.prefix).parameters[0]
            return [main.value(self.numbers.setdefault(name, len(self.numbers)))]

        return *op.supplied((weight, "number"), number), *(op.shared(_port, name) for name in _DEFAULTS)


def _port(main: MainScope, name: str) -> ir.Value:
    default = ir.tensor(_DEFAULTS[name], name=name)
    shape = [f"{name}_{axis}" for axis in range(len(default.shape))]
    port = main.inputs[name] = main.initializers[name] = ir.val(name, default.dtype, shape)
    port.const_value = default
    return port
