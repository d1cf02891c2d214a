"""What a text tells of one matrix: how to round it, and what each scheme would cost in KL.

To second order, an error e in row r costs rows[r] * e H e^T / 2. H is the Hessian of GPTQ, the sum of x x^T
over the matrix's inputs, in which each token is weighted by its squared gradient at the matrix's output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stages.calibrate.candidates import block_sizes
from stages.lib.quantize.blocks import Blocks

_HEAVIEST_TOKEN = 8
"""No token counts more than this many average ones, or a few of them would be all the evidence."""
_PRIOR_TOKENS = 0.5
"""The prior counts as this many tokens for each column. It keeps a short text from being fitted too well."""
_LEAST_SHRINKAGE = 0.01
_DAMPING = 0.02
"""This share of the median column's energy is added to all. A few outlying columns would swamp the mean."""
_NOISE_SHARE = 4
"""The rounding of activations is measured on one token in this many."""
_LARGEST_GROUP = 32
"""The kernels round activations in groups of a block's size, or of this if that is less."""
_BAND = 256
_PIECE_ELEMENTS = 1 << 20


class Statistics:
    """The running sums for a matrix of the shape [out, in]."""

    def __init__(self, shape: Sequence[int], prior: Tensor | None = None) -> None:
        """`prior` is a Hessian, at any scale, to lean on while tokens are few. None is the diagonal."""
        height, width = shape
        self.tokens = 0
        self._prior = prior
        self._lower = torch.zeros(width, width)
        """The Hessian's lower triangle. What lies above it is incomplete."""
        self._rows = torch.zeros(height)
        self._weight = self._squared_weight = 0.0
        self._noise = {size: torch.zeros(width) for size in block_sizes(width) if size <= _LARGEST_GROUP}
        """For each size of group, each input column's weighted squared error when it is rounded to int8."""

    def add_products(self, inputs: Tensor, gradients: Tensor) -> None:
        """Count tokens that the matrix multiplied, given the gradients at its outputs."""
        if not len(inputs):
            return
        squares = gradients.square()
        importance = squares.sum(1)
        capped = importance.clamp(max=_HEAVIEST_TOKEN * importance.mean())
        self._add(inputs, capped, (capped / importance).nan_to_num() @ squares)
        some = -(-len(inputs) // _NOISE_SHARE)
        for size, noise in self._noise.items():
            noise += importance[:some] @ _int8_error(inputs[:some], size).square_() * (len(inputs) / some)

    def add_lookups(self, ids: Tensor, gradients: Tensor) -> None:
        """Count tokens that looked up rows. An error meets their gradient as it meets a product's input."""
        self._add(gradients, torch.ones(len(ids)), torch.bincount(ids, minlength=len(self._rows)).float())

    def _add(self, vectors: Tensor, weights: Tensor, rows: Tensor) -> None:
        weighted = vectors * weights.sqrt()[:, None]
        for start in range(0, len(self._lower), _BAND):
            stop = start + _BAND
            self._lower[start:stop, :stop].addmm_(weighted[:, start:stop].T, weighted[:, :stop])
        if total := float(weights.sum()):
            self._rows += rows / rows.sum() * weighted.norm().square()
            # A tied table mixes look-ups and products, so each batch's weights count on a scale of their own.
            self._weight += len(weights)
            self._squared_weight += float((weights / total * len(weights)).square().sum())
        self.tokens += len(vectors)

    @property
    def energies(self) -> Tensor:
        """The Hessian's diagonal."""
        return self._lower.diagonal()

    def hessian(self, caution: float = 1) -> Tensor | None:
        """Return the lower triangle of the damped Hessian, or None if nothing hung on the matrix.

        `caution` multiplies the weight of the prior and the damping.
        """
        energies, width = self.energies, len(self._lower)
        if not self._weight or not energies.sum() > 0:
            return None
        evidence, prior_tokens = self._weight**2 / self._squared_weight, caution * _PRIOR_TOKENS * width
        shrinkage = max(prior_tokens / (prior_tokens + evidence), _LEAST_SHRINKAGE)
        hessian = self._lower.tril().mul_(1 - shrinkage)
        if self._prior is None:
            hessian.diagonal().copy_(energies)
        else:
            hessian.add_(self._prior, alpha=float(shrinkage * energies.sum() / self._prior.trace()))
        hessian.diagonal().add_(caution * _DAMPING * energies[energies > 0].median())
        return hessian

    def losses(self, matrix: Tensor, costs: Tensor, schemes: list[Blocks]) -> list[float]:
        """Return the KL, summed over the text, that each scheme is expected to add.

        `costs` says what a squared rounding error costs in each column. Errors are taken to be uniform within
        a step. The kernels also round their inputs to int8, and that counts too.
        """
        shares = (self._rows / self._rows.sum()).nan_to_num()
        gains = torch.zeros(matrix.shape[1])
        spans = {size: torch.zeros(matrix.shape[1] // size) for size in block_sizes(matrix.shape[1])}
        step = max(1, _PIECE_ELEMENTS // matrix.shape[1])
        for rows, share in zip(matrix.split(step), shares.split(step), strict=True):
            squares = rows.square()
            gains += share @ squares
            for size, span in spans.items():
                span += share @ squares.unflatten(1, (-1, size)).amax(2)

        def loss(blocks: Blocks) -> float:
            weights = spans[blocks.size] @ costs.view(-1, blocks.size).sum(1) / (12 * blocks.middle**2)
            return float(weights + self._noise[min(blocks.size, _LARGEST_GROUP)] @ gains) / 2

        return [loss(blocks) for blocks in schemes]


def _int8_error(inputs: Tensor, size: int) -> Tensor:
    blocks = inputs.unflatten(1, (-1, size))
    step = blocks.abs().amax(2, keepdim=True).clamp_(min=1e-30) / 127
    return (blocks / step).round_().mul_(step).sub_(blocks).flatten(1)
