"""DrivingSDK's deformable aggregation, point by point on the host. It refuses what is outside its limits."""

import itertools
import math

import torch

import mx_driving


def _on_host(*inputs):
    if mx_driving.came_too_late:
        raise RuntimeError("aclnnDeformableAggregation is not in libopapi.so")
    features, _, _, locations, weights = inputs
    dtypes = [torch.float32, torch.int32, torch.int32, torch.float32, torch.float32]
    if [each.dtype for each in inputs] != dtypes or any(each.device.type != "npu" for each in inputs):
        raise RuntimeError("expected float32 and int32 tensors on the NPU")
    largest = 128, 2048, 2048, 6, 4, 8
    if any(size > limit for size, limit in zip(weights.shape, largest)) or weights.shape[5] != 8:
        raise RuntimeError(f"weights {list(weights.shape)} is outside the limits")
    if features.shape[2] not in (64, 128, 192, 256):
        raise RuntimeError(f"{features.shape[2]} channels are outside the limits")
    if not ((locations >= 0) & (locations <= 1)).all():
        raise RuntimeError("locations must lie in [0, 1]")
    return [each.detach().cpu() for each in inputs]


def _corners(features, shapes, starts, locations, weights):
    """For each pixel read: where, its share, that share's slope in (x, y), and each channel's weight."""
    for place in itertools.product(*map(range, weights.shape[:5])):
        (x, y), (height, width) = locations[place[:4]].tolist(), shapes[place[3:]].tolist()
        if not (0 < x < 1 and 0 < y < 1):
            continue
        u, v = x * width - 0.5, y * height - 0.5
        by_channel = weights[place].repeat_interleave(features.shape[2] // 8)
        for down, right in itertools.product((0, 1), repeat=2):
            i, j = math.floor(v) + down, math.floor(u) + right
            if 0 <= i < height and 0 <= j < width:
                along_y, along_x = 1 - abs(v - i), 1 - abs(u - j)
                slope = (2 * right - 1) * along_y * width, (2 * down - 1) * along_x * height
                pixel = place[0], int(starts[place[3:]]) + i * width + j
                yield place, pixel, along_y * along_x, slope, by_channel


class AdsDeformableAggregation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        features, *_, weights = host = _on_host(*inputs)
        output = torch.zeros(*weights.shape[:2], features.shape[2])
        for place, pixel, share, _, by_channel in _corners(*host):
            output[place[:2]] += share * by_channel * features[pixel]
        return output.to(inputs[0].device)

    @staticmethod
    def backward(ctx, grad_output):
        features, _, _, locations, weights = host = _on_host(*ctx.saved_tensors)
        grad = grad_output.cpu()
        grads = by_feature, by_location, by_weight = [
            torch.zeros_like(t) for t in (features, locations, weights)
        ]
        for place, pixel, share, slope, by_channel in _corners(*host):
            product = grad[place[:2]] * features[pixel]
            by_feature[pixel] += share * by_channel * grad[place[:2]]
            by_weight[place] += share * product.view(8, -1).sum(1)
            by_location[place[:4]] += torch.tensor(slope) * (product * by_channel).sum()
        by_feature, by_location, by_weight = (each.to(grad_output.device) for each in grads)
        return by_feature, None, None, by_location, by_weight
