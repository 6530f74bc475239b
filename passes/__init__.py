"""The rewrite rules. Each module defines one, and is found by being here."""

import importlib
import pkgutil
from collections.abc import Iterable

from opfuse.core.rules import Rule
from opfuse.errors import OpfuseError, did_you_mean


def _discover() -> dict[str, Rule]:
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    rules = {
        each.name: each for module in modules for each in vars(module).values() if isinstance(each, Rule)
    }
    return dict(sorted(rules.items(), key=lambda item: (item[1].order, item[0])))


RULES = _discover()


def _names(given: str | Iterable[str]) -> set[str]:
    names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given) if name.strip()]
    for name in names:
        if name != "default" and name not in RULES:
            raise OpfuseError(
                f"there is no pass '{name}'{did_you_mean(name, RULES)}; there are {', '.join(RULES)}"
            )
    defaults = [rule.name for rule in RULES.values() if rule.default] if "default" in names else []
    return {*names, *defaults}


def select(passes: str | Iterable[str] | None = None, skip: str | Iterable[str] = ()) -> list[Rule]:
    """The rules to run, in their own order. The name `default` stands for all that are on by default."""
    chosen = _names("default" if passes is None else passes) - _names(skip or ())
    return [rule for rule in RULES.values() if rule.name in chosen]
