"""Remembers, by their content, the files that the core has decoded without fault, so they can wait next time.

The table is shared with forked children, so one epoch's workers tell the next. A file may push another out.
"""

from __future__ import annotations

import mmap
import os
from hashlib import sha256

from ..native import core

_TAG_SIZE, _TAGS = 8, 1 << 20
_KEY = os.urandom(4096)  # so that nobody can make a bad file pass for a good one
_table = mmap.mmap(-1, _TAG_SIZE * _TAGS)


class Mark:
    def __init__(self, data: bytes) -> None:
        digest = sha256(b"%d " % len(data) + core.digest_blocks(data, _KEY)).digest()
        start = int.from_bytes(digest[-4:], "little") % _TAGS * _TAG_SIZE
        self._tag, self._place = digest[:_TAG_SIZE], slice(start, start + _TAG_SIZE)

    def is_set(self) -> bool:
        return _table[self._place] == self._tag

    def set(self) -> None:
        _table[self._place] = self._tag
