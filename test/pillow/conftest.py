import pytest
from pillow.files import all_files


@pytest.fixture
def folder(tmp_path):
    """Holds every kind of file, under its kind's name."""
    for name, data in all_files().items():
        (tmp_path / name).write_bytes(data)
    return tmp_path
