"""What the kernel's source and the host's both need."""

import string
import textwrap
from importlib import resources

from opfuse.ascend.kernels import formulas
from opfuse.ascend.kernels.records import Kernel, Variant
from opfuse.core.graph.facts import dtype_name


def filled(template: str, /, **values: object) -> str:
    text = (resources.files(__package__) / "templates" / f"{template}.in").read_text("ascii")
    return string.Template(text).substitute(values)


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 116, initial_indent=indent, subsequent_indent=indent, break_long_words=False)


def _description(kernel: Kernel, key: str, variant: Variant) -> str:
    expression = variant.expression
    names = [f" ({kernel.inputs[index].name})" * (not kernel.is_renamed) for index in variant.given]
    facts = [
        *(
            f"x{index}{names[index]} is {dtype_name(port.dtype)}"
            for index, port in enumerate(expression.inputs)
        ),
        *(f"y{index} is {dtype_name(port.dtype)}" for index, port in enumerate(expression.outputs)),
        *(f"{kernel.inputs[index].name} is absent" for index in variant.absent),
        # A backslash at the end of a line would continue the comment.
        *(f"{name} is {value!a}".replace("\\", "/") for name, value in variant.attributes.items()),
    ]
    return "\n".join(
        [
            *[f"// Variant {key}:"] * bool(key),
            *(wrapped(line, "//     ") for line in formulas.lines(expression)),
            "//",
            wrapped(f"{', '.join(facts)}. The inputs broadcast as in NumPy.", "// "),
        ]
    )


def description(kernel: Kernel) -> str:
    """A comment with the formula and the operands of each variant."""
    return "\n//\n".join(_description(kernel, key, variant) for key, variant in kernel.numbered)
