"""Writes patches.md from the table of patches: python docs/write_patches.py [--print]"""

import sys
from pathlib import Path

from torchvision_npu.patches.table import PATCHES

names: dict[str, dict[str, dict[str, None]]] = {}
for patch in PATCHES:
    owner, _, name = patch.path.rpartition(".")
    place = f"`{owner}`" + (" kernels" if patch.input_type else "")
    names.setdefault(patch.purpose, {}).setdefault(place, {})[f"`{name}`"] = None

rows = "".join(
    f"| {purpose} | {'<br>'.join(place + ': ' + ', '.join(group) for place, group in places.items())} |\n"
    for purpose, places in names.items()
)
page = f"""# What is patched

`import torchvision_npu` applies these patches, and `torchvision_npu.unpatch()` undoes them all.
Until a backend is set, no result changes. If a target has moved in your torchvision, its patch is
skipped with a warning. `python docs/write_patches.py` writes this page from the table that does the patching.

| What the patch does | Where |
|---|---|
{rows}"""

if "--print" in sys.argv:
    print(page, end="")
else:
    Path(__file__).with_name("patches.md").write_text(page)
