"""Runs test_stock.py on the last torchvision that has video readers: `make test-stock-video`.

Usage: beside_stock_readers.py FOLDER, in which that release is installed.
"""

import sys
from pathlib import Path

import pytest
import torch

if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    # Its compiled operators load only beside its own torch. The readers need none, but its import names this.
    torch.library.define("torchvision::nms", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    # If the file skips itself, pytest has collected nothing, and that is a failure.
    sys.exit(pytest.main(["-q", str(Path(__file__).with_name("test_stock.py")), *sys.argv[2:]]))
