"""The containers that `default_collate` builds: dictionaries, lists, named tuples, and users' own."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from functools import lru_cache
from typing import Any, Callable

_STANDARD_MODULES = ("builtins", "collections", "collections.abc", "typing")
_HARMLESS = ("__repr__", "__str__", "__annotate_func__")


def _defines_behaviour(cls: type) -> bool:
    if cls is Counter:  # its `update` adds the batch to the first sample
        return True
    if cls.__module__ in _STANDARD_MODULES or {"_fields", "_make"} <= vars(cls).keys():  # a named tuple
        return False
    names = (name for name in vars(cls) if name.startswith("__") or name in ("update", "items", "pin_memory"))
    return any(name not in _HARMLESS and callable(getattr(cls, name)) for name in names)


@lru_cache(maxsize=256)
def runs_user_code(cls: type) -> bool:
    """Whether building, pickling or pinning such a container shows its items to the user's code."""
    return issubclass(cls, (Mapping, Sequence)) and any(map(_defines_behaviour, cls.__mro__))


def map_leaves(data: Any, function: Callable[[Any], Any]) -> Any:
    """Rebuilds only the containers in which something changes."""
    if isinstance(data, (str, bytes)) or not isinstance(data, (Mapping, Sequence)):
        return function(data)
    old = dict(data.items() if isinstance(data, Mapping) else enumerate(data))
    new = {key: map_leaves(value, function) for key, value in old.items()}
    if all(value is old[key] for key, value in new.items()):
        return data
    if isinstance(data, (MutableMapping, MutableSequence)):
        data = copy.copy(data)
        for key, value in new.items():
            data[key] = value
        return data
    build: Any = type(data)
    if isinstance(data, Mapping):
        return build(new)
    return build(*new.values()) if hasattr(data, "_fields") else build(list(new.values()))
