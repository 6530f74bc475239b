import json

import pytest

import opfuse
from opfuse.models import tiny_lm
from support import BF16, affine_model, declined, fuse, model, normal, operators

ABSENT = {"format": "RESERVED", "type": "UNDEFINED", "shape": []}


def export(source, folder, soc="Ascend910B3", **dims):
    """The entries of Huawei's operators."""
    opfuse.export_atc(source, folder, soc, dims)
    entries = json.loads((folder / "ops.json").read_text())
    return [each for each in entries if not each["op"].startswith("Opfuse")]  # see test_kernels.py


def test_a_scale_entry(tmp_path):
    dynamic = {"format": "ND", "type": "float", "shape": [-1, 3, 4], "shape_range": [[1, -1]]}
    window = {"format": "ND", "type": "float", "shape": [3]}
    assert export(affine_model(), tmp_path) == [
        {
            "op": "Scale",
            "name": "0_Scale",
            "input_desc": [{"name": "x", **dynamic}, {"name": "scale", **window}, {"name": "bias", **window}],
            "output_desc": [{"name": "y", **dynamic}],
            "attr": [
                {"name": "axis", "type": "int", "value": 1},
                {"name": "num_axes", "type": "int", "value": 1},
                {"name": "scale_from_blob", "type": "bool", "value": True},
            ],
        }
    ]


def test_a_loss_entry_has_placeholders_and_an_empty_softmax(tmp_path):
    _, entry = export(tiny_lm.build(), tmp_path, batch=4, seq=16)
    assert entry["op"] == "FusedCrossEntropyLossWithMaxSum"
    assert [tensor["shape"] for tensor in entry["input_desc"][:3] + entry["output_desc"]] == [[64]] * 4 + [
        [0]
    ]
    assert entry["input_desc"][3:] == [ABSENT] * 3


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({}, [1, -1]),
        ({"batch": 4}, [1, -1]),
        ({"batch": (2, 4), "seq": 8}, [16, 32]),
        ({"batch": (0, 4), "seq": 8}, [0, 32]),
        ({"batch": (0, 4)}, [0, -1]),
        ({"batch": (2, -1), "seq": 8}, [16, -1]),
    ],
)
def test_ranges_reach_derived_dimensions(tmp_path, dims, expected):
    assert export(tiny_lm.build(), tmp_path, **dims)[-1]["input_desc"][0]["shape_range"] == [expected]


def test_fused_and_unfused_models_export_alike(tmp_path):
    assert export(opfuse.optimize(tiny_lm.build()).model, tmp_path) == export(tiny_lm.build(), tmp_path)


def test_a_chip_gets_only_its_own_operators():
    feed = tiny_lm.sample_inputs(2, 3)
    on_910 = operators(fuse(tiny_lm.build(), feed, target="ascend910b3").model)
    assert (on_910["FusedCrossEntropyLossWithMaxSum"], on_910["OnlineMaxSum"]) == (1, 0)
    on_310 = operators(fuse(tiny_lm.build(), feed, target="Ascend310P3").model)
    assert (on_310["Scale"], on_310["SoftmaxCrossEntropyLoss"]) == (1, 1)
    brain = model(
        "(bfloat16[2, 3] x) => (bfloat16[2, 3] y) { p = Mul(x, s) y = Add(p, s) }", s=normal(3, dtype=BF16)
    )
    assert "no Scale for bfloat16" in declined(brain, target="Ascend310P3")


@pytest.mark.parametrize("size", [0, -5, (3, 2), (-1, 4), (0, 0), "8"])
def test_sizes_are_checked(tmp_path, size):
    with pytest.raises(opfuse.OpfuseError, match="needs a size of 1 or more"):
        export(affine_model(), tmp_path, N=size)


def test_unknown_names_get_suggestions(tmp_path):
    with pytest.raises(opfuse.OpfuseError, match="did you mean Ascend910B"):
        export(affine_model(), tmp_path, "Ascend910B9")
    with pytest.raises(opfuse.OpfuseError, match="did you mean batch"):
        export(tiny_lm.build(), tmp_path, bacth=1)
    assert not list(tmp_path.iterdir())


def test_a_later_operator_does_not_renumber_an_entry(tmp_path):
    norm = "p = Mul(x, x) m = ReduceMean(p, axes) a = Add(m, e) s = Sqrt(a) d = Div(x, s) o = Mul(d, g)"
    constants = "e = Constant<value_float = 1e-6>() axes = Constant<value_ints = [-1]>()"
    nodes = f"{constants} {norm} t = Softmax(o) u = Mul(t, g) y = Add(u, g)"
    original = model(f"(float[N, 64] x) => (float[N, 64] y) {{ {nodes} }}", opset=18, g=normal(64))
    assert [each["name"] for each in export(original, tmp_path)] == ["0_Scale", "1_RmsNorm"]
