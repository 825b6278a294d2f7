"""The `swiglu_group` operators: their checks and autograd."""

from __future__ import annotations

from functools import partial
from itertools import compress
from typing import Any, Callable

import torch
from torch import Tensor

from . import _swiglu_kernels as kernels
from ._arguments import Arguments
from ._chunks import working_dtype
from ._library import define
from ._routes import routed


def swiglu_group(
    x: Tensor, weight: Tensor | None = None, group_index: Tensor | None = None, *, clamp_limit: float = -1.0
) -> Tensor:
    """`silu(gate) * up * weight`, computed in float32 and rounded once.

    Args:
        x: [..., 2H], the gate and then the up projection.
        weight: float32, of any shape that holds one element per row of `x`.
        group_index: 1-D int64 row counts. Rows beyond their sum give 0.
        clamp_limit: Caps the gate, and bounds `up` on both sides. -1 and 0 mean no clamp.

    Returns:
        [..., H], in the dtype of `x`.
    """
    return _forward(x, weight, group_index, clamp_limit)


def swiglu_group_backward(
    grad_output: Tensor,
    x: Tensor,
    *,
    weight: Tensor | None = None,
    y_origin: Tensor | None = None,
    group_index: Tensor | None = None,
    clamp_limit: float = -1.0,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `swiglu_group` for `x` and for `weight`, each in the shape and dtype of its input.

    `y_origin` is the forward result before weighting. It comes with `weight`, and without them the second
    gradient is None.
    """
    grad_x, grad_weight = _backward(grad_output, x, weight, y_origin, group_index, clamp_limit)
    return grad_x, None if weight is None else grad_weight


def _check(
    operator: str, x: Tensor, weight: Tensor | None, group_index: Tensor | None, limit: float, **halves: Any
) -> Arguments:
    """`halves` are the tensors that are shaped like the result."""
    check = Arguments(operator, x=x, weight=weight, group_index=group_index, **halves)
    check.same_dtype("x", *halves)
    if x.dim() == 0 or x.shape[-1] == 0 or x.shape[-1] % 2:
        raise check.error(f"the last size of x must be even and positive, got shape {list(x.shape)}")
    rows, width = x.numel() // x.shape[-1], x.shape[-1] // 2
    for name, half in halves.items():
        if half is not None and (half.dim() == 0 or half.shape[-1] != width):
            raise check.error(
                f"the last size of {name} must be {width}, half that of x, got {list(half.shape)}"
            )
        if half is not None and half.numel() != rows * width:
            raise check.error(f"{name} has {half.numel() // width} rows, but x has {rows}")
    if weight is not None and weight.dtype not in (torch.float32, working_dtype(x)):
        raise check.error(f"weight must be float32, got {weight.dtype}")
    if weight is not None and weight.numel() != rows:
        raise check.error(f"weight has {weight.numel()} elements, but x has {rows} rows")
    if group_index is not None and (
        group_index.dim() != 1 or group_index.numel() == 0 or group_index.dtype != torch.int64
    ):
        found = f"{group_index.dtype} of shape {list(group_index.shape)}"
        raise check.error(f"group_index must be 1-D, int64 and not empty, got {found}")
    if not (limit >= 0 or limit == -1):
        raise check.error(f"clamp_limit must be positive, or -1 or 0 for no clamp, got {limit}")
    return check


def _checked_forward(kernel: Callable[..., Tensor], *args: Any) -> Tensor:
    _check("swiglu_group", *args)
    return kernel(*args)


def _checked_backward(kernel: Callable[..., Any], needs_y_origin: bool, *args: Any) -> tuple[Tensor, Tensor]:
    grad, x, weight, y_origin, group_index, limit = args
    check = _check(
        "swiglu_group_backward", x, weight, group_index, limit, grad_output=grad, y_origin=y_origin
    )
    if needs_y_origin and (weight is None) != (y_origin is None):
        given = "weight" if y_origin is None else "y_origin"
        raise check.error(f"weight and y_origin come together or not at all, got only {given}")
    return kernel(*args)


def _forward_meta(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _backward_meta(grad: Tensor, x: Tensor, weight: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    grad_weight = x.new_empty(0, dtype=torch.float32) if weight is None else weight.new_empty(weight.shape)
    return x.new_empty(x.shape), grad_weight


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.limit = args
        ctx.save_for_backward(*tensors)
        return _forward(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, group_index = ctx.saved_tensors
        grad_x, grad_weight = _recomputing_backward(*grads, x, weight, None, group_index, ctx.limit)
        return grad_x, None if weight is None else grad_weight, None, None


class _Gradients(torch.autograd.Function):
    """Second derivatives come from running the formulas again under autograd."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        operator, *tensors, ctx.limit = args
        ctx.save_for_backward(*tensors)
        return operator(*tensors, ctx.limit)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        create_graph, needs = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Aliases, or the path from `x` to `y_origin` would count twice.
            inputs: Any = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            # Autograd would keep every chunk anyway.
            results = kernels.backward(*[*inputs, ctx.limit], in_chunks=False)
        outputs, upstream = zip(*(pair for pair in zip(results, grads) if pair[0].requires_grad))
        wanted = list(compress(inputs, needs))
        found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph))
        return None, *(next(found) if need else None for need in needs)


def _define_backward(name: str, needs_y_origin: bool) -> Any:
    operator: Any = define(
        f"{name}(Tensor grad_output, Tensor x, Tensor? weight, Tensor? y_origin, Tensor? group_index, "
        "float clamp_limit) -> (Tensor, Tensor)",
        partial(_checked_backward, routed("swiglu_group_backward", kernels.backward), needs_y_origin),
        partial(_checked_backward, _backward_meta, needs_y_origin),
        lambda *args: _Gradients.apply(operator, *args),
    )
    return operator


_forward = define(
    "swiglu_group(Tensor x, Tensor? weight, Tensor? group_index, float clamp_limit) -> Tensor",
    partial(_checked_forward, routed("swiglu_group", kernels.forward)),
    partial(_checked_forward, _forward_meta),
    _SwiGLU.apply,
)
_backward = _define_backward("swiglu_group_backward", needs_y_origin=True)
# Autograd's own: a `y_origin` in half precision would cost a pass over memory, and round `grad_weight` twice.
_recomputing_backward = _define_backward("_swiglu_group_backward", needs_y_origin=False)
PORTABLE: dict[Any, Callable[..., Any]] = {
    _forward: kernels.forward,
    _backward: kernels.backward,
    _recomputing_backward: kernels.backward,
}
