import os

import pytest

os.environ.setdefault("DS_ACCELERATOR", "cpu")


def pytest_collection_modifyitems(items):
    """`load` repeats a conversion's warnings as Python's. The tests that care about them read the origin's."""
    for item in items:
        if item.path.parent.name == "deepspeed":
            item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning"))
