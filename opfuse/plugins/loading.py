"""Registers users' operators and rules. Nothing here ever looks at a model."""

import contextlib
import importlib.metadata
import itertools
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import opfuse.custom_ops
import opfuse.passes  # noqa: F401  (opfuse's own are registered first)
from opfuse.core.operators import operator
from opfuse.core.operators.operator import OPERATORS, Operator
from opfuse.core.rules import RULES, Rule, register_rule
from opfuse.errors import OpfuseError
from opfuse.plugins.validation import validate_operator, validate_rule

ENTRY_POINT_GROUP = "opfuse.plugins"

_Item = TypeVar("_Item", Operator, Rule)
_lock = threading.RLock()
_serials = itertools.count()
_files: dict[Path, types.ModuleType] = {}
_has_installed = False


def register(item: _Item) -> _Item:
    """Make an operator or a rule known to this process."""
    if isinstance(item, Rule):
        validate_rule(item)
        register_rule(item)
    elif OPERATORS.get(item.name) is not item:
        validate_operator(item)
        operator.register(item)
    return item


def _register_all(loaded: object) -> None:
    members = list(vars(loaded).values()) if isinstance(loaded, types.ModuleType) else [loaded]
    items: list[Any] = [each for each in members if isinstance(each, Operator | Rule)]
    for item in items:
        register(item)


@contextlib.contextmanager
def _all_or_nothing(plugin: str) -> Iterator[None]:
    registries: list[dict[str, Any]] = [OPERATORS, RULES]
    before = [dict(each) for each in registries]
    try:
        yield
    except (Exception, SystemExit) as error:
        for registry, contents in zip(registries, before, strict=True):
            registry.clear()
            registry.update(contents)
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin
        ]
        what = error if isinstance(error, OpfuseError) else f"{type(error).__name__}: {error}"
        raise OpfuseError(f"the plugin {plugin}{f', line {lines[-1]}' if lines else ''}: {what}") from error


def _count_of_plugins_items() -> int:
    items: list[Operator | Rule] = [*OPERATORS.values(), *RULES.values()]
    return sum(not each.built_in for each in items)


def load_plugin(path: str | os.PathLike[str]) -> types.ModuleType:
    """Run a Python file, once, and register the operators and rules among its global names."""
    file = Path(path).resolve()
    with _lock:
        if file not in _files:
            try:
                source = file.read_bytes()
            except OSError as error:
                raise OpfuseError(f"the plugin {path} cannot be read: {error.strerror}") from error
            module = types.ModuleType(f"opfuse_plugin_{next(_serials)}")
            module.__file__, sys.modules[module.__name__] = str(file), module
            with _all_or_nothing(str(file)):
                count = _count_of_plugins_items()
                exec(compile(source, file, "exec"), vars(module))
                _register_all(module)
                if count == _count_of_plugins_items():
                    raise OpfuseError("it defines no Operator and no rule")
            _files[file] = module
        return _files[file]


def loaded_files() -> list[Path]:
    return list(_files)


def load_installed() -> None:
    """Load, once, what installed packages list in the entry point group `opfuse.plugins`."""
    global _has_installed
    with _lock:
        if _has_installed:
            return
        _has_installed = True  # a plugin may itself call opfuse
        try:
            for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
                with _all_or_nothing(
                    f"{entry.value}, which the package {entry.dist and entry.dist.name} installs"
                ):
                    _register_all(entry.load())
        except OpfuseError:
            _has_installed = False
            raise
