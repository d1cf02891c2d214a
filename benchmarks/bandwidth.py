"""The speed of decoding that memory allows: its bandwidth, over the bytes that a token must read."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import onnx_ir as ir
import torch

from benchmarks.contenders import THREADS, chosen_share

_FLOATS = 1 << 28


def limit(build: dict, checkpoint: Path, bandwidths: Sequence[float]) -> tuple[str, list[float]]:
    """Return a description of the limit, and the tokens in a second that each bandwidth allows."""
    read = _bytes_per_token(build["onnx_path"], checkpoint)
    description = f"memory's limit, {read / 1e6:.0f} MB at {median(bandwidths) / 1e9:.1f} GB/s"
    return description, [each / read for each in bandwidths]


def bandwidth(device: str = "cpu") -> float:
    """Return the best of several ways to read a GiB. A product with a vector reads many rows at once."""
    torch.set_num_threads(THREADS)
    values = torch.ones(_FLOATS, device=device)
    products = [partial(torch.mv, values.view(-1, 1 << n), values.new_ones(1 << n)) for n in (10, 12, 14, 16)]

    def seconds(read: Callable[[], torch.Tensor]) -> float:
        """Fetching one element of the result waits for a GPU to finish."""
        return min(repeat(lambda: read().ravel()[0].item(), number=1, repeat=5))

    return values.nbytes / min(map(seconds, (values.sum, *products)))


def _bytes_per_token(graph: str, checkpoint: Path) -> float:
    """Count the chosen experts, and the embedding only if it is also the output matrix."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    is_tied, experts = config.get("tie_word_embeddings", False), chosen_share(checkpoint)
    initializers = (value.const_value for value in ir.load(graph).graph.initializers.values())
    tensors = {(x.location, x.offset): x for x in initializers if isinstance(x, ir.ExternalTensor)}
    return sum(
        tensor.nbytes
        * (experts if ".experts." in tensor.name else is_tied or "embed_tokens" not in tensor.name)
        for tensor in tensors.values()
    )
