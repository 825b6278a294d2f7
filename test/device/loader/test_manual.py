"""The manual's page on libraries says what the tests of those libraries find."""

import re

from device.loader.test_libraries import ON_CPU, ON_DEVICE
from support import ROOT


def test_the_page_says_who_decodes():
    page = (ROOT / "docs" / "libraries.md").read_text()
    rows = re.findall(r"\| `([a-z\d-]+)` \|.*\| (\w+) \|$", page, re.MULTILINE)
    found = {**dict.fromkeys([*ON_DEVICE, "dino", "voc"], "Can"), **dict.fromkeys(ON_CPU, "No")}
    assert len(rows) > 20 and dict(rows) == {name: found[name] for name, _ in rows}
