"""Gradient rules of standard operators. At a kink they choose as PyTorch does."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
