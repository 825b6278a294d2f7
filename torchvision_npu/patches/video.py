"""Patches for torchvision's video."""

from __future__ import annotations

from .mechanics import Patch

PATCHES: list[Patch] = []
