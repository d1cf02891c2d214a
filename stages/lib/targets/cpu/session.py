"""Opens a CPU program, on our kernels where they can run. It reads no graph, so it needs no onnx."""

import ctypes

import numpy as np

from stages.lib.cores import usable_cores
from stages.lib.ir.interface import TOKEN_PLACES
from stages.lib.ir.paging import Pool, is_pool
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.library import OWN_GRAPH, OWN_HEAD, kernels_for
from stages.lib.targets.shared.host import HostSession

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}


class CpuSession(HostSession):
    """A session that has `pools` if its graph is paged. Its caller then owns the state, and feeds it."""

    def __init__(self, part: PartFiles, options: RunOptions, graph: bytes | None = None) -> None:
        """Open the program, or in place of its graph an edited copy."""
        kernels = kernels_for(part, options.kernels)
        if kernels.library:
            graph = graph or (part.folder / (OWN_HEAD if part.is_draft_head else OWN_GRAPH)).read_bytes()
            ctypes.CDLL(str(kernels.library)).use_threads(options.threads or usable_cores())
        super().__init__(part.folder, options, graph, operators=kernels.library)
        self.runner += f", with {kernels.title}"
        ports = (port for port in self._session.get_inputs() if is_pool(port.name))
        self.pools = tuple(Pool(port.name, _DTYPES[port.type], port.shape[1]) for port in ports)
        self.packs_texts = TOKEN_PLACES in self._inputs
        """Whether its graph takes whole texts end to end."""
        self._pool_names = {pool.name for pool in self.pools}

    def _feed(self, name: str, value: np.ndarray) -> None:
        if name in self._pool_names:
            assert value.flags.carray, "A pool is updated where it lies."
            self._fed[name] = value
        else:
            super()._feed(name, value)
