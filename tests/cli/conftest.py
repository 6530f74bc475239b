import sys
import warnings
from types import SimpleNamespace

import pytest

from opfuse.cli import main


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
