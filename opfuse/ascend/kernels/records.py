"""A generated operator, its variants, and the nodes that call it."""

from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir

from opfuse.ascend.kernels import naming
from opfuse.core.expressions import Expression
from opfuse.core.operators.operator import FusedNode, Operand, Operator

FOLDER = "kernels"

# One shape for each input. Equal strings are equal dynamic sizes.
Shapes = list[list[int | str]]


@dataclass
class Variant:
    """The calls of an operator that have the same dtypes, attribute values and absent inputs."""

    expression: Expression
    # For each input of the prototype. The expression has only those that are not absent.
    dtypes: tuple[ir.DataType, ...]
    absent: tuple[int, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    calls: list[Shapes] = field(default_factory=list)

    @property
    def selector(self) -> str:
        """What the tiling function knows the variant by."""
        return repr((self.dtypes, self.absent, self.attributes))

    @property
    def given(self) -> list[int]:
        return [index for index in range(len(self.dtypes)) if index not in self.absent]


@dataclass
class Kernel:
    # The record that the folder's files describe. It is a plugin's own where that keeps its name.
    operator: Operator
    is_renamed: bool
    # A generated type has just one.
    variants: list[Variant] = field(default_factory=list)

    @property
    def inputs(self) -> list[Operand]:
        return [slot for slot in self.operator.inputs if not slot.cpu_only]

    @property
    def numbered(self) -> list[tuple[str, Variant]]:
        """Each variant with its tiling key, which ends its C++ names. A lone one has none."""
        return [(str(key) * (len(self.variants) > 1), each) for key, each in enumerate(self.variants, 1)]

    @property
    def type(self) -> str:
        return self.operator.name

    @property
    def stem(self) -> str:
        return naming.stem(self.type)

    @property
    def source(self) -> str:
        return f"{FOLDER}/op_kernel/{self.stem}.cpp"

    def call_for(self, fused: FusedNode) -> FusedNode:
        """The node, as a call of this operator."""
        if not self.is_renamed:
            return fused
        return FusedNode(fused.node, self.operator, [each for each in fused.inputs if each is not None], {})

    def rename(self, node: onnx.NodeProto) -> None:
        node.op_type = self.type
        node.ClearField("attribute")
        node.input[:] = [name for name in node.input if name]


@dataclass
class Kernels:
    by_node: dict[ir.Node, Kernel] = field(default_factory=dict)
    # The plugins' operators that have other types on the chip.
    renamed: list[Operator] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def distinct(self) -> list[Kernel]:
        return list({kernel.type: kernel for kernel in self.by_node.values()}.values())
