"""Generated operators through the twin. Compiling is slow, so a few operators hold many functions and layouts."""

import numpy as np
import onnx_ir as ir
import pytest
from random_expressions import random_expression

from opfuse.ascend import kernels
from opfuse.ascend.twin import twin
from opfuse.core.expressions import FUNCTIONS, parse
from opfuse.core.expressions.functions import SETTING, TRUTH
from opfuse.core.inference import infer
from opfuse.core.operators.operator import DOMAIN
from opfuse.custom_ops.elementwise import ELEMENTWISE
from opfuse.hardware.chips import require_chip

LACKING = {
    "Ascend910B3": (),
    "Ascend310P3": ("ToBFloat16",),
    "Ascend310B4": ("Sin", "Cos", "Erf", "Gelu", "Pow"),
}
# In a plane these are whole, a column and a row. Where the twin makes a size 1, some become scalars.
LAYOUTS = ["B", "C", "T"], [1, "C", 1], ["B", 1, "T"]


def check(folder, soc, calls):
    """Each call is an expression and a shape for each input."""
    nodes = []
    for text, shapes in calls:
        expression = parse(text)
        inputs = [
            ir.val(f"x{len(nodes)}_{port.name}", port.dtype, shape)
            for port, shape in zip(expression.inputs, shapes, strict=False)
        ]
        outputs = len(expression.outputs)
        nodes.append(
            ir.node(ELEMENTWISE.name, inputs, {"expression": text}, domain=DOMAIN, num_outputs=outputs)
        )
    inputs, outputs = (
        [value for node in nodes for value in getattr(node, side)] for side in ("inputs", "outputs")
    )
    model = ir.Model(ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 20, DOMAIN: 1}), ir_version=10)
    infer(model)
    chip = require_chip(soc)
    for name, text in kernels.files(kernels.choose([model], chip).distinct, chip, [17]).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    report = twin(folder)
    assert len(report.operators) == len({text for text, _ in calls})
    assert all(each.elements for each in report.operators)


def applied(name):
    numbers, truths = iter(["a", "b", "c"]), iter(["p", "q"])
    kinds = FUNCTIONS[name].kinds
    words = ["0.3" if kind == SETTING else next(truths if kind == TRUTH else numbers) for kind in kinds]
    return f"{name} {' '.join(words)}"


def summed(names):
    """Two running sums of all the numbers, and the parity of all the truths."""
    lines = ["input a float32; input b float16; input c int32; input p bool; q = Less b 1; r = Abs a"]
    last = {0: "a", 1: "b", TRUTH: "p"}
    for index, name in enumerate(names):
        key, join = (TRUTH, "Xor") if FUNCTIONS[name].gives == TRUTH else (index % 2, "Add")
        call = applied(name).replace(" a", " r") if name in ("Sqrt", "Log", "Pow") else applied(name)
        lines.append(f"t{index} = {call}; s{index} = {join} {last[key]} t{index}")
        last[key] = f"s{index}"
    return "; ".join(
        [*lines, f"output {last[0]} float32; output {last[1]} float16; output {last[TRUTH]} bool"]
    )


def seeded(soc):
    """The first random expression that reads an input of each layout, and has outputs of several shapes."""
    random = np.random.default_rng(list(LACKING).index(soc))
    functions = [name for name in FUNCTIONS if name not in LACKING[soc]]
    dtypes = ["float32", "float16", "bool", "uint8", *["bfloat16"] * ("ToBFloat16" in functions)]
    while True:
        text = random_expression(random, functions, dtypes, max_inputs=len(LAYOUTS))
        sources = set(map(frozenset, parse(text).sources))
        if len(sources) > 1 and len(frozenset.union(*sources)) == len(LAYOUTS):
            return text


@pytest.mark.parametrize(
    ("soc", "names"),
    [
        ("Ascend910B3", FUNCTIONS),
        # On the other two, only what is lowered otherwise or is likeliest to be missing.
        ("Ascend310P3", ("Floor", "Ceil", "Round", "Pow", "Gelu", "ToFloat16", "IsNaN")),
        ("Ascend310B4", ("Floor", "Tanh", "Sigmoid", "ToBFloat16", "IsNaN")),
    ],
)
def test_the_functions_and_a_random_expression(tmp_path, soc, names):
    calls = [(summed(names), [["N"]] * 4), (seeded(soc), LAYOUTS)]
    # Sizes whose last tile would be one element, or one short row.
    calls += [(summed(names), [[3073]] * 4), (seeded(soc), [[2, 129, 3], [1, 129, 1], [2, 1, 3]])]
    check(tmp_path, soc, calls)
