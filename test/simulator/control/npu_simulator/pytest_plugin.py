"""Fails any test that leaves a violation uncollected. `test/simulate` loads this into pytest."""

from collections.abc import Iterator

import pytest

from . import replace_devices, violations


@pytest.fixture(autouse=True)
def _no_device_violations() -> Iterator[None]:
    yield
    found = violations()
    replace_devices()
    if found:
        pytest.fail("\n  ".join(["simulated device:", *found]), pytrace=False)
