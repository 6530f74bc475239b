"""Keeps the released names of modules that now lie elsewhere."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOMES = {
    "opfuse.ascend.chips": "opfuse.hardware.chips",
    "opfuse.ascend.tiling.head": "opfuse.custom_ops.linear_online_max_sum.ascend",
    "opfuse.ascend.tiling.loss": "opfuse.custom_ops.cross_entropy_loss.ascend",
    "opfuse.ascend.tiling.plan": "opfuse.hardware.tiling",
    "opfuse.ascend.tiling.scale": "opfuse.custom_ops.scale.ascend",
    "opfuse.core.adjoints": "opfuse.core.building.adjoints",
    "opfuse.core.bodies": "opfuse.core.rules.bodies",
    "opfuse.core.builder": "opfuse.core.building.builder",
    "opfuse.core.dims": "opfuse.core.graph.dims",
    "opfuse.core.driver": "opfuse.core.rules.driver",
    "opfuse.core.editing": "opfuse.core.rules.editing",
    "opfuse.core.examples": "opfuse.core.operators.examples",
    "opfuse.core.facts": "opfuse.core.graph.facts",
    "opfuse.core.graphs": "opfuse.core.graph.graphs",
    "opfuse.core.html_report": "opfuse.report.html",
    "opfuse.core.interface": "opfuse.core.inference.interface",
    "opfuse.core.limits": "opfuse.core.graph.limits",
    "opfuse.core.names": "opfuse.core.graph.names",
    "opfuse.core.operands": "opfuse.core.operators.operands",
    "opfuse.core.operator": "opfuse.core.operators.operator",
    "opfuse.core.pictures": "opfuse.report.pictures",
    "opfuse.core.provenance": "opfuse.core.building.provenance",
    "opfuse.core.recording": "opfuse.report.recording",
    "opfuse.core.report": "opfuse.report.report",
    "opfuse.core.sizes": "opfuse.core.building.sizes",
    "opfuse.core.views": "opfuse.core.patterns.views",
    "opfuse.core.weights": "opfuse.core.building.weights",
    "opfuse.passes.support.rows": "opfuse.core.patterns.layouts",
    "opfuse.targets": "opfuse.hardware.targets",
}


class Finder:
    """For the end of `sys.meta_path`, so that it is asked only about what no file provides."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_HOMES[module.__name__])
