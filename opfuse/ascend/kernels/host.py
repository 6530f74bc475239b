"""An operator's host source: its prototype, and the functions that choose a variant and tile it."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.ascend import plugin
from opfuse.ascend.kernels import computing
from opfuse.ascend.kernels.records import Kernel, Variant
from opfuse.ascend.kernels.text import description, filled
from opfuse.core.graph.facts import BFLOAT16
from opfuse.core.operators.operands import Attribute
from opfuse.hardware import vector

# Each attribute type's name in an OpDef, and in RuntimeAttrs.
_METHODS = {
    "bool": ("Bool", "GetBool"),
    "int": ("Int", "GetInt"),
    "float": ("Float", "GetFloat"),
    "string": ("String", "GetStr"),
    "list_int": ("ListInt", "GetListInt"),
    "list_float": ("ListFloat", "GetListFloat"),
}


def _ge_type(dtype: ir.DataType) -> str:
    return f"ge::DT_{'BF16' if dtype == BFLOAT16 else dtype.name}"


def _literal(attribute: Attribute, value: Any) -> str:
    if isinstance(value, tuple):
        element = "float" if attribute.kind == "list_float" else "int64_t"
        return f"std::vector<{element}>{{{', '.join(_literal(attribute, each) for each in value)}}}"
    if attribute.kind.endswith("float"):
        with np.errstate(over="ignore"):
            return computing.literal(float(np.float32(value)))
    return "INT64_MIN" if value == -(2**63) else plugin.literal(value)


def _prototype(kernel: Kernel) -> str:
    combinations = dict.fromkeys(
        (*each.dtypes, *(port.dtype for port in each.expression.outputs)) for each in kernel.variants
    )
    formats = ", ".join(["ge::FORMAT_ND"] * len(combinations))
    lines = []
    for index, slot in enumerate((*kernel.inputs, *kernel.operator.outputs)):
        kind = "Input" if index < len(kernel.inputs) else "Output"
        need = "OPTIONAL" if slot.optional and kind == "Input" else "REQUIRED"
        dtypes = ", ".join(_ge_type(each[index]) for each in combinations)
        lines += [
            f'this->{kind}("{slot.name}").ParamType({need}).DataType({{{dtypes}}})',
            f"    .Format({{{formats}}}).UnknownShapeFormat({{{formats}}});",
        ]
    for each in kernel.operator.attributes:
        need, default = ("REQUIRED", "") if each.required else ("OPTIONAL", _literal(each, each.default))
        lines.append(f'this->Attr("{each.name}").AttrType({need}).{_METHODS[each.kind][0]}({default});')
    return "\n".join(f"        {line}" for line in lines)


def _is_choosy(kernel: Kernel) -> bool:
    """Whether the prototype admits calls that no one variant serves."""
    return bool(
        len(kernel.variants) > 1 or kernel.operator.attributes or any(s.optional for s in kernel.inputs)
    )


def _test(kernel: Kernel, key: int, variant: Variant) -> str:
    dtypes = (
        "ge::DT_UNDEFINED" if index in variant.absent else _ge_type(dtype)
        for index, dtype in enumerate(variant.dtypes)
    )
    conditions = [f"opfuse::HasInputs(context, {{{', '.join(dtypes)}}})"]
    for index, each in enumerate(kernel.operator.attributes):
        value = _literal(each, variant.attributes[each.name])
        getter = f"context->GetAttrs()->{_METHODS[each.kind][1]}({index})"
        conditions.append(f"opfuse::Holds({getter}, {value}) /* {each.name} */")
    return "    if (" + " &&\n        ".join(conditions) + f") {{\n        return {key};\n    }}"


def _by_variant(bodies: Sequence[Sequence[str]], is_checked: bool = False) -> str:
    """The body of a function, from its statements for each variant."""
    texts = ["\n".join(each) for each in bodies]
    if len(set(texts)) == 1 and not is_checked:
        return textwrap.indent(texts[0], "    ")
    cases = "".join(
        f"    case {key}:\n{textwrap.indent(text, ' ' * 8)}\n" for key, text in enumerate(texts, 1)
    )
    switch = f"switch (VariantOf(context)) {{\n{cases}    default:\n        return ge::GRAPH_FAILED;\n}}"
    return textwrap.indent(switch, "    ")


def files(kernel: Kernel, unit: vector.Unit) -> dict[str, str]:
    name, is_choosy = kernel.type, _is_choosy(kernel)
    sources, tiling, shapes, types = [], [], [], []
    # Variants that broadcast alike share their shape inference.
    first_alike: dict[str, str] = {}
    for key, variant in kernel.numbered:
        expression = variant.expression
        bits = ", ".join(bin(sum(1 << index for index in each)) for each in expression.sources)
        sources.append(f"static const uint32_t SOURCES{key}[] = {{{bits}}};")
        plan = f"return opfuse::PlanTiles<{name}Needs{key}, {name}TilingData>(context, SOURCES{key});"
        tiling.append([f"context->SetTilingKey({key});", plan] if key else [plan])
        alike = first_alike.setdefault(f"{len(expression.inputs)} {bits}", key)
        shapes.append([f"return opfuse::InferShapes<{name}Needs{alike}>(context, SOURCES{alike});"])
        settings = (
            f"context->SetOutputDataType({index}, {_ge_type(port.dtype)});"
            for index, port in enumerate(expression.outputs)
        )
        types.append([*settings, "return ge::GRAPH_SUCCESS;"])
    tests = "\n".join(_test(kernel, key, variant) for key, variant in enumerate(kernel.variants, 1))
    source = filled(
        "host.cpp",
        type=name,
        stem=kernel.stem,
        description=description(kernel),
        include_variants='#include "opfuse_variants.h"\n' * is_choosy,
        sources="\n".join(sources),
        variant_of=filled("variant_of", tests=tests) * is_choosy,
        tiling=_by_variant(tiling, is_choosy),
        infer_shapes=_by_variant(shapes),
        infer_types=_by_variant(types),
        prototype=_prototype(kernel),
        config=unit.config,
    )
    shared = {"op_host/opfuse_variants.h": filled("opfuse_variants.h")} if is_choosy else {}
    return {f"op_host/{kernel.stem}.cpp": source, **shared}
