"""Runs torch's collation with our own handler for stacking tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.utils import data as torch_data
from torchvision import tv_tensors

from ..deferred.tensor import computed, contents_of, for_reading
from ..records.program import compiled
from .containers import runs_user_code
from .record_batch import RecordBatch


class _Handlers(dict):
    """torch's map from types to handlers, with one more handler for every container that runs user code."""

    for_user_containers: Callable[..., Any]

    def __contains__(self, cls: Any) -> bool:
        return super().__contains__(cls) or runs_user_code(cls)

    def __missing__(self, cls: type) -> Callable[..., Any]:
        return self.for_user_containers


class Collation:
    """One run of torch's collation, which leaves a `RecordBatch` where it would stack deferred tensors.

    Inside a container that runs user code it leaves the finished tensor, as stock does.
    """

    def __init__(self, compute: Callable[[list[RecordBatch]], list[torch.Tensor]]) -> None:
        self.compute = compute
        self.waiting: list[RecordBatch] = []
        self.has_user_containers = False

    def run(self, samples: Any) -> Any:
        stock = torch_data._utils.collate
        at_once = {**stock.default_collate_fn_map, torch.Tensor: self._join_at_once}
        handlers = _Handlers({**stock.default_collate_fn_map, torch.Tensor: self._join_later})
        handlers.for_user_containers = lambda part, collate_fn_map: stock.collate(
            part, collate_fn_map=at_once
        )
        return stock.collate(samples, collate_fn_map=handlers)

    def _join(self, tensors: Sequence[Any], collate_fn_map: Any) -> Any:
        contents = [contents_of(tensor) for tensor in tensors]
        records: list[Any] = [each and each.pending for each in contents]
        waiting = [record and each for record, each in zip(records, contents)]
        if any(records) and (kind := _common_kind(tensors, waiting)):
            items = [compiled(record) if record else computed(each) for record, each in zip(records, tensors)]
            return RecordBatch(items, *kind)
        stock = torch_data._utils.collate.default_collate_fn_map[torch.Tensor]
        return stock([for_reading(tensor) for tensor in tensors], collate_fn_map=collate_fn_map)

    def _join_later(self, tensors: Sequence[Any], *, collate_fn_map: Any) -> Any:
        joined = self._join(tensors, collate_fn_map)
        if isinstance(joined, RecordBatch):
            self.waiting.append(joined)
        return joined

    def _join_at_once(self, tensors: Sequence[Any], *, collate_fn_map: Any) -> Any:
        joined = self._join(tensors, collate_fn_map)
        if not isinstance(joined, RecordBatch):
            return joined
        self.has_user_containers = True
        return self.compute([joined])[0]


def _common_kind(
    tensors: Sequence[Any], waiting: list[Any]
) -> tuple[tuple[int, ...], torch.dtype, type] | None:
    """None if stock collation has more to do: promoting dtypes, a subclass's own rules, or an error."""
    finished = [computed(tensor) for tensor, contents in zip(tensors, waiting) if not contents]
    for tensor in finished:
        is_plain = type(tensor) in (torch.Tensor, tv_tensors.Image) and tensor.layout == torch.strided
        if not (is_plain and tensor.is_cpu) or tensor.requires_grad:
            return None
    kinds = {(tuple(each.shape), each.dtype) for each in (*filter(None, waiting), *finished)}
    if len(kinds) > 1:
        return None
    cls: type = torch.Tensor
    if tv_tensors.Image in set(map(type, tensors)):  # the answer depends on `set_return_type`
        cls = type(torch.stack([torch.empty(0, device="cpu").as_subclass(tv_tensors.Image)]))
    return *kinds.pop(), cls
