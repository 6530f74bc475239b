import importlib

import pytest

from opfuse import moved


@pytest.mark.parametrize(("old", "new"), moved._HOMES.items())
def test_a_moved_module_keeps_its_released_name(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
