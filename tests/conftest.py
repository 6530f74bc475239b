import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

from opfuse.cli import main
from opfuse.core.operators.operator import OPERATORS
from opfuse.passes import RULES
from opfuse.plugins import loading
from opfuse.runtime import library

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
onnxruntime.set_default_logger_severity(4)


def pytest_addoption(parser):
    parser.addoption("--kernels", type=Path, help="test this build of the kernel library")


def pytest_configure(config):
    if path := config.getoption("--kernels"):
        find = library.find
        library.find = lambda name: path if name == "kernels" else find(name)


@pytest.fixture(autouse=True)
def forget_plugins():
    registries = OPERATORS, RULES, loading._files
    before = [dict(each) for each in registries]
    yield
    for registry, entries in zip(registries, before, strict=True):
        registry.clear()
        registry.update(entries)  # also those that a plugin displaced


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in a fresh folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opfuse", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
