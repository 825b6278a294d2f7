"""The four RoI operators and their gradients in torch operations, with the dispatcher's signatures."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import Arguments
from ._bins import Axis, sampled, snapped, taps
from ._chunks import chunks, dense, widened, working_dtype
from ._rows import blend, gather, spread

_FLOAT32_MIN = torch.finfo(torch.float32).min


class Regions:
    """One call's boxes, checked, scaled and on the host."""

    def __init__(
        self,
        operator: str,
        tensor: Tensor,
        rois: Tensor,
        scale: float,
        bins: tuple[int, int],
        map_shape: tuple[int, ...] | None = None,
    ) -> None:
        """`tensor` is the input, or with `map_shape`, the output's gradient."""
        name = "input" if map_shape is None else "grad"
        check = Arguments(operator, **{name: tensor}, rois=rois)
        check.shape("rois", ["K", 5])
        check.shape(name, "NCHW" if map_shape is None else [len(rois), "C", *bins])
        check.same_dtype(name, "rois")
        if min(bins) < 1:
            raise check.error(f"the output size must be positive, got {list(bins)}")
        self.bins = bins
        self.map_shape = count, channels, height, width = tuple(map_shape or tensor.shape)
        self.planes = bins[0] * bins[1] if operator.startswith("ps_") else 1
        if channels % self.planes:
            raise check.error(f"input channels must be a multiple of {self.planes} bins, got {channels}")
        self.table_shape = torch.Size([count, self.planes, height, width, channels // self.planes])
        self.output_shape = len(rois), channels // self.planes, *bins
        self.is_empty = 0 in (len(rois), channels, height, width)

        rois = widened(rois.cpu())
        if not ((rois[:, 0] > -1) & (rois[:, 0] < count)).all():
            raise check.error(f"rois holds a batch index outside the {count} images of input")
        self.images = rois[:, 0].long()
        x1, y1, x2, y2 = (rois[:, 1:] * scale).t()
        self._axes = (y1, y2, bins[0], height), (x1, x2, bins[1], width)

    def lie_inside(self) -> bool:
        return all(
            ((start >= 0) & (start <= end) & (end <= size)).all() for start, end, _, size in self._axes
        )

    def sampled(self, sampling_ratio: int, aligned: bool, empty_is_nan: bool = False) -> list[Axis]:
        axes = []
        for start, end, bins, size in self._axes:
            start, end = (start - 0.5, end - 0.5) if aligned else (start, end)
            extent = end - start if aligned else (end - start).clamp(min=1)
            axes.append(sampled(start, extent, bins, size, sampling_ratio, empty_is_nan))
        return axes

    def snapped(self, inclusive: bool, margin: int = 0, round_as: torch.dtype | None = None) -> list[Axis]:
        return [
            snapped(
                start.to(round_as).to(start), end.to(round_as).to(end), bins, size, size - margin, inclusive
            )
            for start, end, bins, size in self._axes
        ]

    def table(self, input: Tensor) -> Tensor:
        count, planes, height, width, channels = self.table_shape
        pixels = input.reshape(count, channels, planes, height, width).permute(0, 2, 3, 4, 1)
        return dense(pixels, working_dtype(input)).view(-1, channels)

    def channel_mapping(self, device: torch.device) -> Tensor:
        channels = torch.arange(self.map_shape[1], dtype=torch.int32, device=device)
        return dense(channels.view(self.output_shape[1:]).expand(self.output_shape), torch.int32)


def _average(input: Tensor, regions: Regions, axes: list[Axis]) -> Tensor:
    output = input.new_zeros(regions.output_shape)
    if regions.is_empty:
        return output
    table = regions.table(input)
    for some in taps(regions.images, axes[0], axes[1], regions.table_shape, input.device):
        total = table.new_zeros(())
        for rows, weights in some.pieces(table.shape[1]):
            total = total + blend(gather(table, rows, weights == 0), weights)
        output[some.boxes] = total.permute(0, 3, 1, 2).to(output.dtype)
    return output


def _average_backward(grad: Tensor, regions: Regions, axes: list[Axis]) -> Tensor:
    if regions.is_empty:
        return grad.new_zeros(regions.map_shape)
    table = grad.new_zeros(regions.table_shape, dtype=working_dtype(grad))
    for some in taps(regions.images, axes[0], axes[1], table.shape, grad.device):
        share = dense(grad.index_select(0, some.boxes).permute(0, 2, 3, 1), table.dtype)
        for rows, weights in some.pieces(table.shape[-1]):
            spread(table.flatten(0, 3), rows, weights, share)
    return dense(table.permute(0, 4, 1, 2, 3), grad.dtype).view(regions.map_shape)


def roi_align(
    input: Tensor, rois: Tensor, scale: float, down: int, across: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    regions = Regions("roi_align", input, rois, scale, (down, across))
    return _average(input, regions, regions.sampled(sampling_ratio, aligned))


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, down: int, across: int, *rest: int
) -> Tensor:
    *map_shape, sampling_ratio, aligned = rest
    regions = Regions("roi_align", grad, rois, scale, (down, across), tuple(map_shape))
    return _average_backward(grad, regions, regions.sampled(sampling_ratio, bool(aligned)))


def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, down: int, across: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    regions = Regions("ps_roi_align", input, rois, scale, (down, across))
    # Unlike roi_align, torchvision divides by a count of no samples here.
    axes = regions.sampled(sampling_ratio, aligned=True, empty_is_nan=True)
    return _average(input, regions, axes), regions.channel_mapping(input.device)


def ps_roi_align_backward(
    grad: Tensor, rois: Tensor, _: Tensor, scale: float, down: int, across: int, ratio: int, *map_shape: int
) -> Tensor:
    regions = Regions("ps_roi_align", grad, rois, scale, (down, across), map_shape)
    return _average_backward(grad, regions, regions.sampled(ratio, aligned=True))


def ps_roi_pool(input: Tensor, rois: Tensor, scale: float, down: int, across: int) -> tuple[Tensor, Tensor]:
    regions = Regions("ps_roi_pool", input, rois, scale, (down, across))
    # torchvision never reads the map's last row or column, although its gradient reaches them.
    axes = regions.snapped(inclusive=False, margin=1)
    return _average(input, regions, axes), regions.channel_mapping(input.device)


def ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, _: Tensor, scale: float, down: int, across: int, *map_shape: int
) -> Tensor:
    regions = Regions("ps_roi_pool", grad, rois, scale, (down, across), map_shape)
    # Only here does torchvision round float64 boxes as float32.
    return _average_backward(grad, regions, regions.snapped(inclusive=False, round_as=torch.float32))


def roi_pool(input: Tensor, rois: Tensor, scale: float, down: int, across: int) -> tuple[Tensor, Tensor]:
    regions = Regions("roi_pool", input, rois, scale, (down, across))
    output = input.new_zeros(regions.output_shape)
    argmax = input.new_full(regions.output_shape, -1, dtype=torch.int32)
    if regions.is_empty:
        return output, argmax
    table = regions.table(input)
    table.masked_fill_(table.isnan(), _FLOAT32_MIN)  # torchvision passes over NaN
    area = input.shape[2] * input.shape[3]
    y, x = regions.snapped(inclusive=True)
    for some in taps(regions.images, y, x, regions.table_shape, input.device):
        best, place = table.new_full((), _FLOAT32_MIN), argmax.new_full((), -1)
        for rows, _ in some.pieces(table.shape[1]):
            values = gather(table, rows)
            highest = values.amax(3, keepdim=True)
            # The first of equal pixels wins, which no device's argmax promises.
            first = torch.where(values == highest, (rows % area).int()[..., None], area).amin(3)
            place = torch.where(highest[:, :, :, 0] > best, first, place)
            best = torch.maximum(highest[:, :, :, 0], best)
        filled = (some.line_weights[:, :, None, :1] * some.column_weights[:, None, :, :1]) > 0
        output[some.boxes] = torch.where(filled, best, 0.0).permute(0, 3, 1, 2).to(output.dtype)
        argmax[some.boxes] = torch.where(filled, place, -1).permute(0, 3, 1, 2)
    return output, argmax


def roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, scale: float, down: int, across: int, *map_shape: int
) -> Tensor:
    _, channels, height, width = map_shape
    result = grad.new_zeros(map_shape, dtype=working_dtype(grad))
    if result.numel() == 0:
        return result.to(grad.dtype)
    channel = torch.arange(channels, device=grad.device)[:, None, None]
    for part in chunks(len(rois), 4 * channels * down * across, grad.device):
        maps = rois[part, 0].long()[:, None, None, None] * channels + channel
        places = maps * (height * width) + argmax[part].clamp(min=0)
        shares = torch.where(argmax[part] >= 0, widened(grad[part]), 0.0)
        result.view(-1).index_add_(0, places.reshape(-1), shares.reshape(-1))
    return result.to(grad.dtype)
