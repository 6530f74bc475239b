"""Elementwise: any expression over inputs that broadcast. The expression also says what the operands are."""

import functools
from dataclasses import replace

from opfuse.core import expressions
from opfuse.core.expressions import Expression, writing
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Facts
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops.elementwise import ascend


def _shapes(parsed: Expression, *inputs: Facts, expression: str) -> list[dims.Shape | None]:
    known = [each.shape for each in inputs if each.shape is not None]
    for axis in range(1, max(map(len, known), default=0) + 1):
        sizes = {size for each in known if len(each) >= axis and isinstance(size := each[-axis], int)}
        require(len(sizes - {1}) <= 1, f"the shapes {', '.join(map(dims.describe, known))} do not broadcast")
    shapes: list[dims.Shape | None] = []
    for sources in parsed.sources:
        given = [shape for index in sources if (shape := inputs[index].shape) is not None]
        shapes.append(dims.broadcast(*given) if len(given) == len(sources) else None)
    return shapes


@functools.lru_cache(maxsize=1024)
def _record_for(*, expression: str) -> Operator:
    parsed = expressions.parse(expression)
    return replace(
        ELEMENTWISE,
        inputs=tuple(Operand(f"x{index}", port.dtype) for index, port in enumerate(parsed.inputs)),
        outputs=tuple(Operand(f"y{index}", port.dtype) for index, port in enumerate(parsed.outputs)),
        infer=functools.partial(_shapes, parsed),
        body=lambda b, *inputs, expression: writing.write(b, parsed, inputs),
        compute=lambda *arrays, expression: parsed.evaluate(arrays),
        min_opset=writing.oldest_opset(parsed),
        specialised=None,
    )


_SNAKE = "t0 = Mul g x; t1 = Sin t0; t2 = Pow t1 2; t3 = Div t2 g; t4 = Add x t3"

ELEMENTWISE = register(
    Operator(
        name="Elementwise",
        summary="an expression of elementwise steps, over inputs that broadcast",
        inputs=(),
        outputs=(),
        attributes=(Attribute("expression", "", required=True),),
        types={},
        specialised=_record_for,
        built_in=True,
        in_cann=False,
        chips={family: {} for family in ascend.FAMILY_LIMITS},
        family_limits=ascend.FAMILY_LIMITS,
        fusion_type="ELEMWISE",
        cases=tuple(
            Case(
                [(2, 3, 5), (3, 1)],
                {
                    "expression": f"input x {dtype}; input g {dtype}; {_SNAKE}; output t4 {dtype}; output t1 {dtype}"
                },
            )
            for dtype in ("float32", "float16", "bfloat16")
        ),
    )
)
