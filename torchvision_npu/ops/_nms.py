"""Non-maximum suppression in torch operations.

Boxes are taken in blocks, best first. A block loses whatever overlaps a box that is already kept. Inside
it, "keep each box that no kept, better box overlaps" is repeated from "keep all". The greedy answer is the
only fixed point of that rule, and the host waits once per block to learn that it was reached.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .. import report
from ._arguments import Arguments
from ._chunks import chunks, widened

BLOCK = 2048
ROUNDS = 16


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    check = Arguments("nms", boxes=boxes, scores=scores)
    check.shape("boxes", ["N", 4])
    check.shape("scores", [len(boxes)])
    if len(boxes) == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    check.same_dtype("boxes", "scores")

    order = widened(scores).sort(descending=True, stable=True).indices
    boxes = widened(boxes).index_select(0, order)
    threshold = iou_threshold if boxes.dtype == torch.float64 else _float32_at_most(iou_threshold)
    kept = order[:0]
    for start in range(0, len(boxes), BLOCK):
        block = boxes[start : start + BLOCK]
        alive = torch.ones(len(block), dtype=torch.bool, device=boxes.device)
        for part in chunks(len(kept), 2 * len(block), boxes.device):
            alive &= ~_overlaps(boxes.index_select(0, kept[part]), block, threshold).any(0)
        kept = torch.cat([kept, _survivors(block, alive, threshold) + start])
    return order.index_select(0, kept)


def _float32_at_most(value: float) -> float:
    """torchvision compares a float32 ratio with a double. Rounding the double down gives the same answers."""
    nearest = np.float32(min(value, 3e38))
    return float(np.nextafter(nearest, np.float32("-inf")) if float(nearest) > value else nearest)


def _overlaps(these: Tensor, those: Tensor, threshold: float) -> Tensor:
    left, top, right, bottom = these.t().contiguous()[:, :, None]
    x1, y1, x2, y2 = those.t().contiguous()
    shared = torch.minimum(right, x2).sub_(torch.maximum(left, x1)).clamp_(min=0)
    shared *= torch.minimum(bottom, y2).sub_(torch.maximum(top, y1)).clamp_(min=0)
    union = ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)).sub_(shared)
    return shared.div_(union) > threshold


def _survivors(block: Tensor, alive: Tensor, threshold: float) -> Tensor:
    """The positions in the block that greedy suppression keeps, ascending."""
    suppresses = _overlaps(block, block, threshold).float().triu_(1)
    keep = before = alive
    for _ in range(min(ROUNDS, len(block))):
        before, keep = keep, alive & (torch.mm(keep.float()[None], suppresses)[0] == 0)
    # One download serves both outcomes.
    state = torch.cat([torch.stack([alive, before, keep], 1).to(block.dtype), block], 1).cpu()
    if torch.equal(state[:, 1], state[:, 2]):
        return keep.float().sort(descending=True, stable=True).indices[: int(state[:, 2].sum())]

    # Each link of a chain takes a round, so a long one is work for a sequential processor.
    with report.declined("nms", f"a chain of overlaps in one block outlasts {ROUNDS} rounds"):
        positions = state[:, 0].nonzero()[:, 0]
        chosen = torch.ops.torchvision.nms(state[positions, 3:], -positions.to(state.dtype), threshold)
        return positions[chosen].to(block.device)
