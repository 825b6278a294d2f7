"""Patches for torchvision's operators."""

from __future__ import annotations

from .mechanics import Patch

PATCHES: list[Patch] = []
