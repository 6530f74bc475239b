"""All that a file with your own operators and rules imports, and the ways to load one."""

from onnx_ir import DataType

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph.dims import may_equal
from opfuse.core.graph.facts import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT_TYPES,
    INT32,
    INT64,
    Facts,
    dtype_of,
    facts_of,
    shape_of,
)
from opfuse.core.operators.operator import Attribute, Case, FusedNode, Indices, Operand, Operator, require
from opfuse.core.operators.shifts import Drift, ShiftRule
from opfuse.core.patterns import ANY, ROW, Const, Match, Var, beside, chain, column, op, rows, through, views
from opfuse.core.patterns.views import scalar
from opfuse.core.rules import Declined, decline_unless_float, other_reader, rule
from opfuse.hardware.chips import Chip
from opfuse.hardware.tiling import Plan, Tile, row_tiles, share_out
from opfuse.plugins.loading import load_installed, load_plugin, loaded_files, register

__all__ = [
    "ANY",
    "BFLOAT16",
    "BOOL",
    "FLOAT16",
    "FLOAT32",
    "FLOAT_TYPES",
    "INT32",
    "INT64",
    "ROW",
    "Attribute",
    "Builder",
    "Case",
    "Chip",
    "Const",
    "DataType",
    "Declined",
    "Drift",
    "Facts",
    "Family",
    "FusedNode",
    "Indices",
    "Match",
    "Operand",
    "Operator",
    "Plan",
    "ShiftRule",
    "Tile",
    "Var",
    "beside",
    "chain",
    "column",
    "decline_unless_float",
    "dtype_of",
    "facts_of",
    "load_installed",
    "load_plugin",
    "loaded_files",
    "may_equal",
    "op",
    "other_reader",
    "register",
    "require",
    "row_tiles",
    "rows",
    "rule",
    "scalar",
    "shape_of",
    "share_out",
    "through",
    "views",
]
