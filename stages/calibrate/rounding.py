"""Rounds matrices with searched scales and error feedback."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stages.calibrate.feedback import Feedback
from stages.lib.quantize.blocks import Blocks, Parts
from stages.lib.quantize.tolerance import strayed_rows

_PEAK_STEPS = {4: (7, 7.4, 7.8, 8.1, 8.4, 8.7, 9, 9.5), 8: (127,)}
"""The steps that a block's largest weight may be given. More than there are clips it, to serve the rest."""
_LEAST_SCALE = 2.0**-24
"""This is the smallest float16."""
_BAND = 32
"""This many columns take the errors of all earlier bands in one product."""
_CACHED_ELEMENTS = 1 << 17


def round_matrices(matrices: Tensor, feedback: Sequence[Feedback], blocks: Blocks) -> Parts:
    """Return the stored form of a stack of matrices [count, out, in], each with its own feedback.

    A row that feedback has carried further than validation allows is rounded to nearest instead.
    """
    scales = torch.stack(
        [_search_scales(matrix, each.costs, blocks) for matrix, each in zip(matrices, feedback, strict=True)]
    )
    parts = _stored(_steps_with_feedback(matrices, scales, feedback, blocks), scales, blocks)
    strayed = strayed_rows(blocks, blocks.decode(parts), matrices.numpy())
    if strayed.any():
        for part, nearest in zip(parts, _nearest(matrices[torch.from_numpy(strayed)], blocks), strict=True):
            part[strayed] = nearest
    return parts


def _nearest(rows: Tensor, blocks: Blocks) -> Parts:
    scales = _search_scales(rows, torch.ones(rows.shape[1]), blocks)
    return _stored(_clipped(rows / scales.repeat_interleave(blocks.size, 1), blocks), scales, blocks)


def _search_scales(rows: Tensor, costs: Tensor, blocks: Blocks) -> Tensor:
    """Return the scale at which each block loses least. Its sign gives the largest weight the longer side."""
    costs, found = (costs / costs.max()).view(-1, blocks.size), []
    for piece in rows.unflatten(1, costs.shape).split(max(1, _CACHED_ELEMENTS // rows.shape[1])):
        low, high = piece.amin(2, keepdim=True), piece.amax(2, keepdim=True)
        peaks = torch.maximum(high, -low) / torch.tensor(_PEAK_STEPS[blocks.bits]).view(-1, 1, 1, 1)
        scales = (peaks + _LEAST_SCALE).half().float().copysign(-(low + high))
        if len(scales) > 1:
            losses = torch.stack([_loss(piece, scale, costs, blocks) for scale in scales], -1)
            scales = scales.gather(0, losses.argmin(-1)[None, ..., None])
        found.append(scales[0, ..., 0])
    return torch.cat(found)


def _loss(values: Tensor, scales: Tensor, costs: Tensor, blocks: Blocks) -> Tensor:
    errors = torch.addcmul(values, _clipped(values / scales, blocks), scales, value=-1)
    return errors.square_().mul_(costs).sum(2)


def _steps_with_feedback(
    matrices: Tensor, scales: Tensor, feedback: Sequence[Feedback], blocks: Blocks
) -> Tensor:
    """Round one column of every matrix at a time. The scales are fixed, so columns may come in any order."""
    stack, order = torch.arange(len(matrices))[:, None], torch.stack([each.order for each in feedback])
    shares = torch.stack([each.shares for each in feedback])
    errors = matrices.mT.contiguous()[stack, order]
    """Each column's weights, until it is rounded. From then on, what rounding left of them."""
    by_column, steps = scales.mT.contiguous(), torch.empty(errors.shape, dtype=torch.int8)
    for start in range(0, order.shape[1], _BAND):
        band = slice(start, start + _BAND)
        own, own_shares = errors[:, band], shares[:, band, band]
        own_scales = by_column[stack, order[:, band] // blocks.size]
        targets = torch.baddbmm(own, shares[:, band, :start], errors[:, :start])
        columns = zip(*(each.split(1, 1) for each in (targets, own, own_scales, own_shares)), strict=True)
        for at, (target, error, scale, share) in enumerate(columns):
            target += share[..., :at] @ own[:, :at]
            error.addcmul_(_clipped(target.div_(scale), blocks), scale, value=-1)
        steps[stack, order[:, band]] = targets.to(torch.int8)
    return steps.mT


def _clipped(steps: Tensor, blocks: Blocks) -> Tensor:
    """Round to whole steps within the scheme's range, in place."""
    return steps.round_().clamp_(-blocks.middle, blocks.middle - 1)


def _stored(steps: Tensor, scales: Tensor, blocks: Blocks) -> Parts:
    values = steps.to(torch.int8).contiguous().numpy().view(np.uint8) + np.uint8(blocks.middle)
    return blocks.pack(values), scales.half().numpy()
