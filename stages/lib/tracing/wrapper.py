"""A wrapper declares a graph's inputs and outputs around a call of transformers' own model."""

from abc import ABC, abstractmethod
from typing import Any

import onnx_ir as ir
import torch

from stages.lib.models.architecture import decoder_layers
from stages.lib.tracing.markers import CANDIDATES
from stages.lib.tracing.tracer import Tracer

Outputs = dict[str, torch.Tensor]


class Wrapper(ABC):
    """Takes the model, without weights, and the `arguments` of the `Graph` that names it."""

    dimensions: tuple[str | None, ...] = ("batch_size", "seq_len", CANDIDATES)
    """The names of up to three symbolic dimensions. Only the second is also traced at a great length."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def layers(self) -> torch.nn.ModuleList:
        """Return the stack of repeated layers, of which each kind is traced only once."""
        return decoder_layers(self.model)

    @abstractmethod
    def trace(self, tracer: Tracer) -> Outputs:
        """Make the inputs with `tracer.input`, call the model, and return the outputs by name."""

    def name_dimensions(self, graph: ir.Graph) -> None:
        """Give the traced graph's ports any further symbolic dimensions that a runtime expects."""
        return
