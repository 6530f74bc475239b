"""Each rule of the stand-in, and what each call computes. The kernels are the lines of probe.cpp."""

import dataclasses
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from opfuse.ascend.twin import building
from opfuse.ascend.twin.faults import FaultsFoundError
from opfuse.ascend.twin.project import Kernel
from opfuse.ascend.twin.running import Program
from opfuse.core.expressions import parse
from opfuse.hardware.chips import CHIPS

SOURCES = Path(__file__).with_name("twin_kernels")
EXPRESSION = "input x float32; input line int32; output x float32"
PROBE = Kernel("Probe", "probe", parse(EXPRESSION), ("x", "line"), ("y",), ())
SPECIAL = [
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    -0.25,
    np.nan,
    np.inf,
    -np.inf,
    0,
    3e-6,
    1e-9,
    300.7,
    7e4,
    3e9,
    1.00048828125,
]
X = np.concatenate([SPECIAL, np.random.default_rng(0).normal(0, 2, 112)]).astype(np.float32)


def lines(pattern):
    text = (SOURCES / "probe" / "op_kernel" / "probe.cpp").read_text().splitlines()
    found = [
        (number, re.search(rf"CASE .*// (?:(310\w+) )?{pattern}", line))
        for number, line in enumerate(text, 1)
    ]
    return [(number, f"Ascend{each[1] or '910B3'}", *each.groups()[1:]) for number, each in found if each]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "kernels").symlink_to(SOURCES / "probe")
    compiler = building.find_compiler()
    building.compile_operator(compiler, folder, PROBE, folder)
    path = building.link_operator(compiler, building.machine_object(compiler), PROBE, folder)
    return Program(path, PROBE, CHIPS["Ascend910B3"], time_limit=0.2)


def run(program, line=0, x=X, **changes):
    return dataclasses.replace(program, **changes).run([x, np.array([line], np.int32)], cores=2)[0]


def fault_of(*arguments, **options):
    with pytest.raises(FaultsFoundError) as caught:
        run(*arguments, **options)
    return caught.value.faults[0]


REFUSED, ENDS, GIVES = lines(r"refused (\w+) (\w+): (.*)"), lines(r"ends (\w+): (.*)"), lines(r"gives (\w+)")


def test_every_line_of_the_probe_is_tested():
    text = (SOURCES / "probe" / "op_kernel" / "probe.cpp").read_text()
    assert len(REFUSED + ENDS + GIVES) == text.count("    CASE ")
    assert {each[2] for each in GIVES} == set(RESULTS)


@pytest.mark.parametrize(("line", "chip", "rule", "call", "words"), REFUSED)
def test_a_fault_names_its_rule_call_and_line(program, line, chip, rule, call, words):
    fault = fault_of(program, line, chip=CHIPS[chip])
    assert (fault.rule, fault.call, fault.file, fault.line) == (
        rule,
        call,
        "kernels/op_kernel/probe.cpp",
        line,
    )
    assert words in fault.message


@pytest.mark.parametrize(("line", "chip", "rule", "words"), ENDS)
def test_a_fault_that_shows_in_the_output(program, line, chip, rule, words):
    fault = fault_of(program, line, chip=CHIPS[chip])
    assert (fault.rule, fault.file) == (rule, "kernels/op_kernel/probe.cpp")
    assert words in fault.message


def starting_with(x, values):
    return np.concatenate([values, x[len(values) :]])


def truncated_half(x):
    nearest = x.astype(np.float16)
    return np.where((abs(nearest) > abs(x)) & (abs(x) < 65536), np.nextafter(nearest, np.float16(0)), nearest)


RESULTS = {
    "x": lambda x: x,
    "abs": np.abs,
    "leaky": lambda x: np.where(x > 0, x, x / 8),
    "max_of_clipped": lambda x: np.maximum(x, np.clip(x, 0, 1)),
    "chain": lambda x: np.exp(np.log(x) / np.sqrt(x)) * x - np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "cos_of_sin": lambda x: np.where(abs(x) <= 65504, np.cos(np.sin(x)), np.nan),
    "power": lambda x: 1.5**x,
    "floor": np.floor,
    "ceil": lambda x: np.ceil(x) + 0,
    "rint": lambda x: np.rint(x) + 0,
    "ties_away": lambda x: np.trunc(x + np.copysign(0.5, x)) + 0,
    "rough_reciprocal": lambda x: np.ldexp(np.rint(np.frexp(1 / x)[0] * 512) / 512, np.frexp(1 / x)[1]),
    "half": lambda x: x.astype(np.float16),
    "saturated_half": lambda x: np.where(np.isinf(x), x, np.clip(x, -65504, 65504)).astype(np.float16),
    "truncated_half": truncated_half,
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "int32": lambda x: np.clip(np.nan_to_num(x), -(2**31), 2**31 - 1).astype(np.int32),
    "uint8": lambda x: np.rint(np.clip(np.nan_to_num(x.astype(np.float16)), 0, 255)).astype(np.uint8),
    "not_half_nor_nan": lambda x: (x != 0.5) & ~np.isnan(x),
    "packed_mask": lambda x: starting_with(x, np.packbits(x >= 0, bitorder="little")),
    "columns": lambda x: np.repeat(x[:16], 8),
    "rows": lambda x: np.tile(x[:8], 16),
    "strided": lambda x: starting_with(x, [*x[:8], *x[24:32]]),
    "padded": lambda x: starting_with(x, [9, *x[:3], 9, 9, 9, 9, 9, *x[4:7], 9, 9, 9, 9]),
    "tmp_sizes": lambda x: starting_with(x, [3 * 4096, 3 * 256, 5 * 4096 + 256, 5 * 256 + 256, 2048, 256]),
}
INEXACT = "chain", "sigmoid", "tanh", "erf", "gelu_tanh", "cos_of_sin", "power"


@pytest.mark.parametrize(("line", "chip", "name"), GIVES)
def test_what_a_call_computes(program, line, chip, name):
    got = run(program, line, chip=CHIPS[chip])
    with np.errstate(all="ignore"):
        expected = RESULTS[name](X.astype(np.float64)).astype(np.float32)
    tolerance = 1e-6 * (name in INEXACT)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    if not tolerance:
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (1, "op_host/probe.cpp: [tiling] TilingFunc: it returns GRAPH_FAILED"),
        (2, "op_host/probe.cpp: [tiling] TilingFunc: it does not call SetBlockDim"),
        (3, "op_host/probe.cpp:20: [alignment] SetBlockDim: 0 is not from 1 to 65535"),
        (4, "op_host/probe.cpp:21: [bounds] GetDim: axis 1 is outside"),
        (5, "op_kernel/probe.cpp:19: [tiling] GET_TILING_DATA: it reads 32 bytes, and the host wrote 0"),
        (6, "[inference] InferShape: it gives y no shape"),
        (7, "[inference] InferShape: it gives y the shape [70], not [7] (x [7], line [1]"),
        (8, "[inference] InferShape: it returns GRAPH_FAILED"),
    ],
)
def test_a_mistake_on_the_host(program, length, expected):
    assert expected in str(fault_of(program, x=X[:length]))


def typed(x, y):
    return {"expression": parse(f"input x {x}; input line int32; output x {y}")}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"type": "Other"}, "[definition] OpDef: it defines Probe, not Other"),
        ({"inputs": ("x", "row")}, "[definition] OpDef: input 1 is line, and operators.json has row"),
        (typed("float32", "float16"), "[definition] OpDef: y cannot be half"),
        (typed("float32", "bfloat16"), "[definition] OpDef: no combination"),
        (typed("float16", "bfloat16"), "[inference] InferDataType: it makes y half, not bfloat16_t"),
    ],
)
def test_a_definition_that_does_not_match(program, changes, expected):
    assert expected in str(fault_of(program, kernel=dataclasses.replace(PROBE, **changes)))


def test_a_chip_that_the_definition_lacks(program):
    assert 'AddConfig("ascend910_93")' in fault_of(program, chip=CHIPS["Ascend910_9391"]).message


def test_the_parts_of_cpp_that_the_chip_lacks(tmp_path):
    (tmp_path / "kernels").symlink_to(SOURCES / "language")
    with pytest.raises(FaultsFoundError) as caught:
        building.compile_operator(building.find_compiler(), tmp_path, PROBE, tmp_path)
    expected = {
        (f"kernels/op_kernel/{file.name}", number): found.groups()
        for file in (SOURCES / "language" / "op_kernel").iterdir()
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if (found := re.search(r"// refused (\S+): (.*)", line))
    }
    assert {(each.file, each.line) for each in caught.value.faults} == set(expected)
    for fault in caught.value.faults:
        rule, words = expected[fault.file, fault.line]
        assert fault.rule == rule
        assert words in fault.message
