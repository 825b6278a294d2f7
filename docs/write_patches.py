"""Writes patches.md from the table of patches: python docs/write_patches.py [--print]"""

import sys
from itertools import chain
from pathlib import Path

from torchvision_npu.patches.mechanics import Group
from torchvision_npu.patches.table import ON_FIRST_USE, PATCHES

names: dict[str, dict[str, dict[str, None]]] = {}
groups = [row.patches if isinstance(row, Group) else [row] for row in (*PATCHES, *ON_FIRST_USE)]
for patch in chain.from_iterable(groups):
    owner, _, name = patch.path.rpartition(".")
    place = f"`{owner}`" + (" kernels" if patch.input_type else "")
    names.setdefault(patch.purpose, {}).setdefault(place, {})[f"`{name}`"] = None

rows = "".join(
    f"| {purpose} | {'<br>'.join(place + ': ' + ', '.join(group) for place, group in places.items())} |\n"
    for purpose, places in names.items()
)
page = f"""# What is patched

`import torchvision_npu` applies these patches, and `torchvision_npu.unpatch()` undoes them all.
Until a backend is set, no result changes. The patches on Pillow, and those listed after them, wait for the
first use of `'npu'`.

If a name that a patch needs has moved in your torch, torchvision or Pillow, one warning names it, and that
part runs at stock speed. `python docs/write_patches.py` writes this page from the patch table.

| What the patch does | Where |
|---|---|
{rows}"""

if "--print" in sys.argv:
    print(page, end="")
else:
    Path(__file__).with_name("patches.md").write_text(page)
