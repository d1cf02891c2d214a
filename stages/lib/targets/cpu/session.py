"""Opens a CPU program, on our kernels where they can run. It reads no graph, so it needs no onnx."""

import ctypes

import numpy as np

from stages.errors import UnsupportedError
from stages.lib.cores import default_threads
from stages.lib.ir.interface import LORA_IDS, TOKEN_PLACES, WEIGHTS_FILES
from stages.lib.ir.paging import Pool, is_pool
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Tensors
from stages.lib.targets.cpu.attaching import attached_inputs
from stages.lib.targets.cpu.library import OWN_GRAPH, OWN_HEAD, kernels_for, needs_our_kernels
from stages.lib.targets.cpu.numa import spread_weights
from stages.lib.targets.shared.host import HostSession

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}
_ONLY_THE_BASE = np.zeros((0, 0), np.int64)


class CpuSession(HostSession):
    """A session that has `pools` if its graph is paged. Its caller then owns the state, and feeds it."""

    def __init__(self, part: PartFiles, options: RunOptions, graph: bytes | None = None) -> None:
        """Open the program, or in place of its graph an edited copy."""
        kernels = kernels_for(part, options.kernels)
        adapters = attached_inputs(part.folder)
        if adapters and not kernels.library:
            raise UnsupportedError(needs_our_kernels(kernels))
        if kernels.library:
            threads = options.threads or default_threads()
            if graph is None and not part.is_draft_head:
                spread_weights(part.folder.absolute().parent.glob(WEIGHTS_FILES), threads)
            graph = graph or (part.folder / (OWN_HEAD if part.is_draft_head else OWN_GRAPH)).read_bytes()
            ctypes.CDLL(str(kernels.library)).use_threads(threads)
        super().__init__(part.folder, options, graph, operators=kernels.library)
        self.runner += f", with {kernels.title}"
        ports = (port for port in self._session.get_inputs() if is_pool(port.name))
        self.pools = tuple(Pool(port.name, _DTYPES[port.type], port.shape[1]) for port in ports)
        self.packs_texts = TOKEN_PLACES in self._inputs
        """Whether its graph takes whole texts end to end."""
        self._pool_names = {pool.name for pool in self.pools}
        self._fed |= {name: value for name, value in adapters.items() if name in self._inputs}

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        if LORA_IDS in self._fed and LORA_IDS not in feeds:  # Otherwise those of an earlier run would stay.
            feeds = {**feeds, LORA_IDS: _ONLY_THE_BASE}
        return super().run(feeds, fetch_state=fetch_state)

    def _feed(self, name: str, value: np.ndarray) -> None:
        if name in self._pool_names:
            assert value.flags.carray, "A pool is updated where it lies."
            self._fed[name] = value
        else:
            super()._feed(name, value)
