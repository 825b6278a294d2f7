"""How an operator is described to the checker."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Callable

import torch

Sample = Mapping[str, Any]

MODES = "eager", "decomposed", "compiled", "opcheck", "gradcheck"
_DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16

# By mode and dtype: |actual - expected| may reach this times 1 + |expected|. A compiler may reorder sums.
TOLERANCES: Mapping[tuple[str, torch.dtype], float] = MappingProxyType(
    {
        (mode, dtype): tolerance
        for mode, row in (
            ("eager", (1e-12, 1e-5, 1e-3, 1e-2)),
            ("decomposed", (1e-12, 1e-5, 1e-3, 1e-2)),
            ("compiled", (1e-11, 2e-5, 2e-3, 2e-2)),
        )
        for dtype, tolerance in zip(_DTYPES, row)
    }
)


@dataclass(frozen=True)
class OperatorCase:
    """One operator, described once for every check.

    Attributes:
        name: What failures call it.
        function: Takes a sample's items as keyword arguments. Returns tensors.
        reference: The same, written independently. It runs on the CPU, with half precision widened to
            float32, and autograd differentiates it.
        samples: From a dtype to dictionaries of arguments, with CPU tensors. It runs under a fixed seed.
            `gradcheck` takes the first one in float64, which should be small and away from any kink.
        bad_inputs: From a dtype to pairs of a sample and a pattern that its error message must contain.
        dtypes: Those to check.
        no_grad: The floating-point arguments that have no gradient.
        decompositions: For each overload outside `aten` that runs forward or backward, the same computation
            in torch operations.
        modes: The checks that apply.
        tolerances: Entries that replace those of `TOLERANCES`.
    """

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    samples: Callable[[torch.dtype], Iterable[Sample]]
    bad_inputs: Callable[[torch.dtype], Iterable[tuple[Sample, str]]] | None = None
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float16, torch.bfloat16)
    no_grad: Collection[str] = ()
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    modes: Sequence[str] = MODES
    tolerances: Mapping[tuple[str, torch.dtype], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.modes or not set(self.modes) <= set(MODES):
            raise ValueError(f"modes must be some of {MODES}, got {self.modes!r}")
        if not self.dtypes:
            raise ValueError("dtypes must not be empty")
        if isinstance(self.no_grad, str):
            raise ValueError(f"no_grad must be a list of names, such as [{self.no_grad!r}]")
        for key in self.tolerances:
            if key not in TOLERANCES:
                raise ValueError(
                    f"the keys of tolerances are pairs such as ('eager', torch.float32), got {key!r}"
                )
