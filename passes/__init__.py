"""The rewrite rules. Each module defines one, and is found by being here."""

import importlib
import pkgutil
from collections.abc import Iterable

from opfuse.core.rules import RULES as RULES
from opfuse.core.rules import Rule, in_order, register_rule
from opfuse.errors import OpfuseError, did_you_mean

for _found in pkgutil.iter_modules(__path__):
    for _item in vars(importlib.import_module(f"{__name__}.{_found.name}")).values():
        if isinstance(_item, Rule):
            register_rule(_item)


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
    return in_order([rule for rule in RULES.values() if rule.name in chosen])
