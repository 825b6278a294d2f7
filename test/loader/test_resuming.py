"""torchdata's StatefulDataLoader counts what it has delivered, so nothing of ours may read ahead of it."""

import pytest
from loader.libraries import resumed_epoch
from support import DATA, compare


@pytest.mark.parametrize("workers", [0, 2])
def test_resumes_at_the_same_sample(workers):
    compare(lambda: resumed_epoch(DATA, workers), ["decode", "to_tensor"])
