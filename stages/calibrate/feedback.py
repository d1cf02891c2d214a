"""How each column of a matrix makes up for the rounding errors of the columns before it, as in GPTQ."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Feedback:
    """The factors of a Hessian, H = U D U^T, with its columns in order of falling energy.

    GPTQ factors the inverse of H. These factors give the same rounding, with no inverse to compute.
    """

    order: Tensor
    """The columns, in the order in which they are rounded."""
    costs: Tensor
    """D: what a squared rounding error costs in each column, once the later ones have made up for it."""
    shares: Tensor
    """U^T without its diagonal: row k says how much of each earlier error the k-th in order takes on."""

    @classmethod
    def of(cls, lower: Tensor) -> Self:
        """Factor a positive definite Hessian, given its lower triangle."""
        roots, rising = lower.diagonal().sqrt().sort(stable=True)
        hessian = (lower + lower.tril(-1).T).index_select(0, rising).index_select(1, rising)
        factor = torch.linalg.cholesky(hessian.div_(roots).div_(roots[:, None])).mul_(roots[:, None])
        pivots = factor.diagonal().clone()
        costs = torch.empty_like(pivots).index_copy_(0, rising, pivots.square())
        return cls(rising.flip(0), costs, factor.div_(pivots).T.flip(0, 1).tril_(-1))

    @classmethod
    def none(cls, width: int) -> Self:
        """Return the feedback that leaves each weight to be rounded to nearest."""
        return cls(torch.arange(width), torch.ones(width), torch.zeros(width, width))

    def append(self, file: BinaryIO) -> int:
        """Write the factors, and return their offset. The shares go as a triangle of float16."""
        offset, below = file.tell(), np.tri(len(self.order), k=-1, dtype=bool)
        shares = self.shares.clamp(-6e4, 6e4).half().contiguous().numpy()[below]
        for array in (self.order.numpy(), self.costs.numpy(), shares):
            file.write(array.data)
        return offset

    @classmethod
    def read(cls, path: Path, offset: int, width: int) -> Self:
        """Read the factors that `append` wrote at this offset."""
        shares = np.zeros((width, width), np.float16)
        with path.open("rb") as file:
            file.seek(offset)
            order, costs = np.fromfile(file, np.int64, width), np.fromfile(file, np.float32, width)
            shares[np.tri(width, k=-1, dtype=bool)] = np.fromfile(file, np.float16, width * (width - 1) // 2)
        return cls(torch.from_numpy(order), torch.from_numpy(costs), torch.from_numpy(shares).float())
