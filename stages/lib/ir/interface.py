"""The inputs and outputs of an exported graph, readable without onnx."""

from dataclasses import dataclass

from stages.lib.models.facts import VisionFacts
from stages.records import Record

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
RETAINED = "_RetainedState"
KV_STATES = ("past_key.", "past_value.")
STATES = (*KV_STATES, "conv_state.", "recurrent_state.")


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    """A NumPy name."""
    shape: tuple[int | str, ...]

    def sized(self, symbols: dict[str, int]) -> tuple[int, ...]:
        return tuple(symbols[dim] if isinstance(dim, str) else dim for dim in self.shape)


@dataclass(frozen=True)
class Interface(Record):
    FILE = "interface.json"

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    vision: VisionFacts | None
    """Set on a vision tower, and on a language half that takes its outputs."""
    weights: int
    """Elements in the weights file."""
    matmul_weights: int
    """Those of them that are the constant operand of a MatMul."""

    @property
    def names(self) -> set[str]:
        return {port.name for port in (*self.inputs, *self.outputs)}

    @property
    def states(self) -> tuple[Port, ...]:
        """The inputs that carry a layer's memory of earlier tokens."""
        return tuple(port for port in self.inputs if port.name.startswith(STATES))
