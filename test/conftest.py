import pytest
import torchvision

import torchvision_npu


@pytest.fixture(autouse=True)
def _stock_backend_afterwards():
    yield
    torchvision_npu.patch()
    torchvision.set_image_backend("PIL")


@pytest.fixture
def npu():
    torchvision.set_image_backend("npu")
