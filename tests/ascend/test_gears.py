import json

import pytest

import opfuse
from opfuse.ascend import input_shapes
from opfuse.cli.options import parse_dims, parse_sizes
from opfuse.core import io
from opfuse.core.inference import interface
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import require_chip
from support import model, normal


def prepared(inputs, sizes, soc="Ascend910B3"):
    loaded = io.load(model(f"({inputs}) => (float[] y) {{ y = Neg(x) }}"))
    interface.fix_dimensions(loaded, {name: size for name, size in sizes.items() if isinstance(size, int)})
    return input_shapes.prepare(loaded, require_chip(soc), sizes)


def general(shapes, gears):
    return [f"--input_shape={shapes}", f"--dynamic_dims={gears}", "--input_format=ND"]


@pytest.mark.parametrize(
    ("inputs", "sizes", "flags"),
    [
        (
            "float[b, s] x, float[b] m, float[3] k",
            {"b": [8, 1, 4, 4], "s": 16},
            ["--input_shape=x:-1,16;m:-1;k:3", "--dynamic_batch_size=1,4,8"],
        ),
        (
            "float[b, 3, h, w] x",
            {"w": {96, 128}, "h": {32, 64}, "b": 1},
            ["--input_shape=x:1,3,-1,-1", "--dynamic_image_size=32,96;64,96;32,128;64,128"],
        ),
        (
            "float[1, 3, n, n] x",
            {"n": {32, 64}},
            ["--input_shape=x:1,3,-1,-1", "--dynamic_image_size=32,32;64,64"],
        ),
        ("float[1, 3, h, 8] x", {"h": {32, 64}}, general("x:1,3,-1,8", "32;64")),
        ("float[b, 3] x, float s", {"b": {1, 2}}, general("x:-1,3;s:", "1;2")),
        ("float[b, b] x", {"b": {1, 2}}, general("x:-1,-1", "1,1;2,2")),
        ("float[a] x, float[b] m", {"a": {1, 2}, "b": {3, 4}}, general("x:-1;m:-1", "1,3;1,4;2,3;2,4")),
        ("float[b, s] x, float[s] m", {"b": (2, 2), "s": {16, 32}}, general("x:2,-1;m:-1", "16,16;32,32")),
        ("float[2, ?] x", {"x[1]": {16, 32}}, general("x:2,-1", "16;32")),
        ("float[b, s] x", {"b": [1, 8]}, ["--input_shape=x:1~8,-1"]),
        ("float[b, 3] x", {"b": 2}, []),
    ],
)
def test_the_flags_fit_the_gears(inputs, sizes, flags):
    assert prepared(inputs, sizes).flags == flags


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"s": {1, 2}}, "give 'b' one size or gears"),
        ({"s": {1, 2}, "b": (1, 4)}, "give 'b' one size or gears"),
        ({"s": set(range(1, 52)), "b": {1, 2}}, "102 gears, and ATC takes at most 100"),
        ({"s": [4, 4, 4]}, "two different gears"),
        ({"s": []}, "two different gears"),
        ({"s": [0, 4, 8]}, "size of 1 or more"),
        ({"s": [1, 2.5, 8]}, "size of 1 or more"),
        ({"s": [128, 64]}, "a set of gears"),
        ({"seq": {1, 2}}, "no dimension 'seq'"),
    ],
)
def test_gears_that_atc_would_refuse_are_an_error(sizes, message):
    with pytest.raises(OpfuseError, match=message):
        prepared("float[b, s] x", sizes)


def test_a_chip_without_ranges_takes_gears():
    assert "--dynamic_batch_size=1,2" in prepared("float[b] x", {"b": {1, 2}}, "Ascend310B1").flags
    blocked = prepared("float[b] x", {"b": (1, 2)}, "Ascend310B1")
    assert not blocked.flags
    assert "gears with --dim" in blocked.obstacle


def test_samples_lie_within_the_sizes():
    sizes = {"fixed": 3, "gears": [64, 16, 32], "past": (0, -1), "narrow": (2, 3), "image": (224, 1024)}
    assert input_shapes.samples(sizes) == [
        {"fixed": 3, "gears": 16, "past": 1, "narrow": 2, "image": 224},
        {"fixed": 3, "gears": 64, "past": 8, "narrow": 3, "image": 448},
    ]
    assert input_shapes.samples({}) == [{}]


def test_only_atc_takes_a_list_on_the_command_line():
    assert parse_dims(["s=128, 64", "b=1:4", "s=64,128"]) == {"s": {64, 128}, "b": (1, 4)}
    with pytest.raises(OpfuseError, match="only `opfuse atc` takes a list"):
        parse_sizes(["s=64,128"])


@pytest.mark.parametrize("option", ["s=4,4", "s=0,4", "s=4,", "s=4,,8", "s=1:4,8", "s=-1,4"])
def test_a_malformed_list_is_an_error(option):
    with pytest.raises(OpfuseError, match=r"'s'|--dim s"):
        parse_dims([option])


def test_single_operators_get_the_range_that_gears_span(tmp_path):
    text = "(float[b, 4, 8] x) => (float[b, 4, 8] y) { p = Mul(x, gain)  y = Add(p, offset) }"
    source = model(text, gain=normal(4, 1), offset=normal(4, 1, seed=1))
    [entry] = opfuse.export_atc(source, tmp_path, "Ascend910B3", {"b": [8, 2, 4]}, whole_model=False).entries
    assert entry["input_desc"][0]["shape_range"] == [[2, 8]]
    [case] = json.loads((tmp_path / "msopst/Scale_case.json").read_text())
    assert case["input_desc"][0]["shape"] == [8, 4, 8]
