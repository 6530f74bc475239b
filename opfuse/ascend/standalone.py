"""An operator's NumPy implementation as source that needs only NumPy, for a machine without opfuse."""

import ast
import inspect
import textwrap
import types
from collections.abc import Callable
from typing import Any

_MODULES = ("numpy", "math", "itertools")


class NotStandaloneError(Exception):
    """The function needs something that cannot be written out."""


def _definition(function: types.FunctionType, name: str) -> ast.FunctionDef:
    try:
        [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, ValueError) as error:
        raise NotStandaloneError from error
    if not isinstance(node, ast.FunctionDef) or node.decorator_list or function.__closure__:
        raise NotStandaloneError
    node.name = name
    for each in ast.walk(node):
        if isinstance(each, ast.arg):
            each.annotation = None
        elif isinstance(each, ast.FunctionDef):
            each.returns = None
        elif isinstance(each, ast.AnnAssign):
            each.annotation = ast.Name("object")
    return node


def source_of(function: Callable[..., Any], name: str) -> str:
    """The function under this name, after the imports, constants and functions that it uses."""
    written: dict[str, object] = {}
    imports: list[str] = []
    definitions: list[str] = []

    def write(name: str, item: object) -> None:
        if name in written:
            if written[name] is not item:
                raise NotStandaloneError
            return
        written[name] = item
        if isinstance(item, types.ModuleType) and item.__name__ in _MODULES:
            imports.append(f"import {item.__name__} as {name}")
        elif isinstance(item, bool | int | float | str):
            definitions.append(
                f"{name} = float('{item}')" if isinstance(item, float) else f"{name} = {item!r}"
            )
        elif isinstance(item, type) and issubclass(item, Exception):
            definitions.append(f"{name} = ValueError")
        elif isinstance(item, tuple) and all(isinstance(each, types.FunctionType) for each in item):
            for each in item:
                write(each.__name__, each)
            definitions.append(f"{name} = [{', '.join(each.__name__ for each in item)}]")
        elif isinstance(item, types.FunctionType):
            node = _definition(item, name)
            for used in sorted({each.id for each in ast.walk(node) if isinstance(each, ast.Name)}):
                if used in item.__globals__ and used not in item.__code__.co_varnames:
                    write(used, item.__globals__[used])
            definitions.append(ast.unparse(node))
        else:
            raise NotStandaloneError

    write(name, function)
    return "\n\n\n".join(["\n".join(sorted(imports)), *definitions]) + "\n"
