"""Runs transformers' model with all its weights in memory, or with one layer there at a time."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch
from transformers.utils.logging import set_tqdm_hook

from stages.lib.cores import usable_cores
from stages.lib.models.architecture import (
    CONFIG_FILE,
    ModelClass,
    decoder_class,
    decoder_layers,
    empty_model,
    read_config,
)
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.files import ADAPTER_CONFIG
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.headers import stored_tensors
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.models.checkpoints.pieces import Transposed
from stages.lib.probes.attention_blocks import attention_in_blocks
from stages.lib.probes.linear_products import faster_products
from stages.lib.probes.lockstep import run_in_lockstep
from stages.lib.thread_pools import on_all_cores
from stages.progress import Advance, Progress

Rounding = Callable[[str, np.ndarray], None]
"""Overwrites the values of the named parameter, or leaves them alone."""
Result = TypeVar("Result")
_MANY_WEIGHTS = 1 << 22


class TransformersModel:
    """Unmodified transformers' model, whose weights can be replaced by rounded ones.

    `read` gives the values of each of the parameters in `names` that the network lacks.
    """

    def __init__(
        self, network: Any, names: Collection[str], read: Callable[[str], np.ndarray], *, layerwise: bool
    ) -> None:
        self._readable, self._values_of, self.layerwise = set(names), read, layerwise
        self._roundings: list[Rounding] = []
        self.network: Any = _eager(network)
        self.layers = decoder_layers(self.network)
        self._names: dict[int, str] = {}
        for name, tensor in self.network.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), name)
        paged = {id(t) for t in self.layers.state_dict(keep_vars=True).values()} if layerwise else set()
        self._fill([t for t in _tensors(self.network) if t.is_meta and id(t) not in paged])

    def logits(self, token_ids: Sequence[Sequence[int]], kept: Sequence[int], **inputs: Any) -> np.ndarray:
        """Return the logits [rows, kept positions, vocabulary] of one uncached pass. `run` must call this."""
        ids, positions = torch.tensor(token_ids), torch.tensor(kept, dtype=torch.long)
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            return self.network(**inputs, logits_to_keep=positions).logits.numpy()
        return self.network(**inputs).logits[:, positions].numpy()

    def run(self, calls: Iterable[Callable[[], Result]], advance: Advance) -> list[Result]:
        """Return the results of calls that each run the network. `advance` counts each layer of each call.

        Layer by layer, memory holds each call's hidden states, but only one call's logits.
        """
        with _enough_memory(), torch.no_grad(), attention_in_blocks(self.network), ExitStack() as stack:
            stack.enter_context(faster_products(self.network))
            for layer in self.layers:
                stack.enter_context(layer.register_forward_hook(lambda *_: advance(1)))
            if self.layerwise:
                return run_in_lockstep(calls, self.layers, self.resident)
            return [call() for call in calls]

    def round(self, rounding: Rounding) -> None:
        """Round the weights, on top of any earlier rounding. A layer is rounded when it is next loaded."""
        self._roundings.append(rounding)
        for tensor in _tensors(self.network):
            if not tensor.is_meta:
                rounding(self._names[id(tensor)], tensor.detach().numpy())

    @contextmanager
    def resident(self, layer: torch.nn.Module) -> Iterator[None]:
        """Keep a layer's weights in memory for as long as the context lasts."""
        absent = [tensor for tensor in _tensors(layer) if tensor.is_meta]
        self._fill(absent)
        yield
        for tensor in absent:
            _swap(tensor, torch.empty_like(tensor, device="meta"))

    def load(self, module: torch.nn.Module, prefix: str) -> None:
        """Give its weights, rounded as the network's are, to a module that is not part of the network."""
        for name, tensor in module.state_dict(prefix=f"{prefix}.", keep_vars=True).items():
            if tensor.is_meta:
                self._read(name, tensor)

    def _read(self, name: str, tensor: torch.Tensor) -> None:
        _swap(tensor, torch.from_numpy(self._values_of(name)).to(tensor.dtype))
        for rounding in self._roundings:
            rounding(name, tensor.detach().numpy())

    def _fill(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            # Only a vision tower that is not built can be missing: the load stage saw to that.
            if (name := self._names[id(tensor)]) in self._readable:
                self._read(name, tensor)


class ReferenceModel(TransformersModel):
    """The model with a checkpoint's weights, which transformers reads itself where it can."""

    def __init__(
        self,
        model: Path,
        checkpoint: Checkpoint,
        progress: Progress,
        *,
        layerwise: bool,
        model_class: ModelClass = decoder_class,
    ) -> None:
        self.parameters = Parameters(model, checkpoint, progress)
        is_ours = layerwise or _has_square_transposed_experts(self.parameters)
        loaded = None if is_ours else _from_pretrained(model, checkpoint, progress, model_class)
        self.loaded_by_transformers = loaded is not None
        network = loaded or empty_model(read_config(model), model_class)
        super().__init__(network, self.parameters.names, self._read_on_all_cores, layerwise=layerwise)

    def _read_on_all_cores(self, name: str) -> np.ndarray:
        if math.prod((piece := self.parameters.piece(name)).shape) < _MANY_WEIGHTS:
            return self.parameters.read(name)
        values, read_into = np.empty(piece.shape, np.float32), self.parameters.files.read_into
        step = -(-len(values) // usable_cores())
        on_all_cores(
            lambda at: piece.fill(values[at : at + step], at, read_into), range(0, len(values), step)
        )
        return values


@contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" in str(error):  # torch has no class for this error on the CPU.
            raise MemoryError from error
        raise


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}.values())


def _swap(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Replace a tensor's values in place, so that tied parameters stay one."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    torch.utils.swap_tensors(
        tensor, torch.nn.Parameter(values, requires_grad=False) if is_parameter else values
    )


def _eager(network: Any) -> Any:
    """Choose transformers' plainest implementations, since the faster ones ignore soft-capping and sinks."""
    for module in network.modules():
        if hasattr(module, "config") and hasattr(module.config, "_experts_implementation"):
            module.config._experts_implementation = "eager"
    return network.eval().requires_grad_(False)


def _has_square_transposed_experts(parameters: Parameters) -> bool:
    """Return whether transformers would misread experts, whose orientation it takes from their shape."""
    pieces = map(parameters.piece, parameters.names)
    shapes = (piece.shape for piece in pieces if isinstance(piece, Transposed))
    return any(len(shape) == 3 and shape[1] == shape[2] for shape in shapes)


def _from_pretrained(model: Path, checkpoint: Checkpoint, progress: Progress, model_class: ModelClass) -> Any:
    """Return transformers' own reading of the checkpoint, which also checks ours.

    The result is None where transformers cannot read all of it, would dequantise on a GPU, or would unpickle.
    It would also need peft for an adapter, and of two shards with one tensor it takes the last.
    """
    if len(checkpoint.parts) > 1 or not all(name.endswith(".safetensors") for name in checkpoint.weights):
        return None
    if "quantization_config" in read_document(checkpoint.path(CONFIG_FILE, progress)):
        return None
    paths = {name: checkpoint.path(name, progress) for name in (*checkpoint.files, *checkpoint.weights)}
    if len(checkpoint.weights) > 1 and stored_tensors(checkpoint, progress).duplicates:
        return None
    # In the checkpoint's own folder, transformers would also apply an adapter that lies there.
    with TemporaryDirectory() as folder:
        for name, path in paths.items():
            if name != ADAPTER_CONFIG and "/" not in name:
                Path(folder, name).symlink_to(path.absolute())
        return _loaded(folder, read_config(model), model_class)


def _loaded(folder: str, config: Any, model_class: ModelClass) -> Any:
    usual_bars = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        network, report = model_class(config).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, ValueError):
        return None
    finally:
        set_tqdm_hook(usual_bars)
    return None if report["missing_keys"] or report["mismatched_keys"] else network
