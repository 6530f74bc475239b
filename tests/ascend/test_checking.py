import copy
import json

import pytest

import opfuse


def tensor(*shape, dtype="float", layout="ND"):
    return {"format": layout, "type": dtype, "shape": list(shape)}


SCALE = {
    "op": "Scale",
    "input_desc": [tensor(2, 3, 4), tensor(3), tensor(dtype="UNDEFINED", layout="RESERVED")],
    "output_desc": [tensor(2, 3, 4)],
    "attr": [
        {"name": "axis", "type": "int", "value": 1},
        {"name": "num_axes", "type": "int", "value": 1},
        {"name": "scale_from_blob", "type": "bool", "value": True},
    ],
}
DELETE = object()


@pytest.fixture
def check(tmp_path):
    def run(content, soc=None):
        (tmp_path / "ops.json").write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
        return opfuse.check_atc(tmp_path / "ops.json", soc)

    return run


def edited(path, value):
    entry = holder = copy.deepcopy(SCALE)
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        holder = holder[step]
    if value is DELETE:
        del holder[last]
    else:
        holder[last] = value
    return entry


def test_file_names(check):
    entries = [SCALE, edited("name", "a/b"), {**SCALE, "compile_flag": 1}, edited("name", "x" * 200)]
    tail = "_Scale_0_2_2_3_4_0_2_3_28_40_0_2_2_3_4.om"
    result = check(entries)
    assert (result.errors, result.om_names) == ([], [f"0{tail}", f"1{tail}", "x" * 128 + ".om"])


def test_an_operator_of_somebody_elses(check):
    entry = {
        "op": "Conv",
        "input_desc": [tensor(8, dtype="Float16", layout="fractal_nz")],
        "output_desc": [tensor()],
    }
    assert (check([entry]).findings, check([entry]).om_names) == ([], ["0_Conv_1_29_8_0_2.om"])


def test_a_bom_and_crlf_make_no_difference(check):
    assert check(json.dumps([SCALE], indent=2).replace("\n", "\r\n").encode("utf-8-sig")) == check([SCALE])


@pytest.mark.parametrize(
    ("path", "value", "field", "code", "words"),
    [
        ("op", DELETE, "op", "E10026", "required"),
        ("input_desc.0.type", "fp16", "input_desc[0].type", "E10027", "did you mean float16"),
        ("input_desc.0.format", "NCL", "input_desc[0].format", "E10027", "does not know"),
        ("input_desc.1.shape", DELETE, "input_desc[1].shape", "E10032", "required"),
        ("input_desc.1.shape", "3", "input_desc[1].shape", "E10032", "a list of int"),
        ("input_desc.2.format", "ND", "input_desc[2]", "E10027", "absent input"),
        ("output_desc.0", SCALE["input_desc"][2], "output_desc[0]", "E10027", "cannot be absent"),
        ("output_desc", [], "output_desc", "E13014", "1 outputs"),
        ("input_desc", [tensor(3)], "input_desc", "E13014", "needs 2 inputs"),
        ("input_desc.0.shape", [-1, 3, 4], "input_desc[0].shape_range", "E13014", "one [low, high]"),
        ("input_desc", [{**tensor(3), "name": "x"}] * 2, "input_desc[1].name", "E14001", "twice"),
        ("attr.0.name", "", "attr[0].name", "E10029", "empty"),
        ("attr.0.type", "Int", "attr[0].type", "E10030", "did you mean int"),
        ("attr.2.value", 1, "attr[2].value", "E10032", "true or false"),
        ("attr.0.value", 1.5, "attr[0].value", "", "fraction"),
        ("attr.2.name", "scaleFromBlom", "attr[2].name", "", "did you mean scale_from_blob"),
        ("attr.0.value", 2, "input_desc", "", "needs [4] at axis 2"),
        ("input_desc.1.type", "float16", "input_desc", "", "must be float32"),
        ("output_desc.0.shape", [2, 3], "output_desc[0]", "", "give float32[2, 3, 4]"),
        ("attrs", [], "attrs", "", "did you mean attr"),
        ("input_desc.1.const_value", [1], "input_desc[1].const_value", "", "1 numbers"),
    ],
)
def test_a_fault_names_its_entry_field_and_code(check, path, value, field, code, words):
    result = check([edited("name", "good"), edited(path, value)])
    [error] = result.errors
    assert (error.entry[:7], error.field, error.code, result.om_names) == (
        "entry 1",
        field,
        code,
        ["good.om"],
    )
    assert words in error.message


def test_two_entries_with_one_file_name(check):
    assert "also compiles to a.om" in str(check([edited("name", "a")] * 2).errors[0])


def test_a_chip(check):
    assert "has no Scale" in str(check([SCALE], "Ascend310B1").errors[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        (b"[\n// x\n]", "no comments"),
        (b"```json\n[]", "Markdown"),
        (b"[{},\n]", "comma"),
    ],
)
def test_a_usual_slip_in_the_json_is_named(check, content, cause):
    with pytest.raises(opfuse.OpfuseError, match=f"line .*{cause}"):
        check(content)


def test_a_bare_object(check):
    assert "array" in str(check(SCALE).errors[0])


@pytest.mark.parametrize("content", [b"", b"[{},]", b"[NaN]", "[]".encode("utf-16"), b"[" * 100000])
def test_what_is_not_json(check, content):
    with pytest.raises(opfuse.OpfuseError, match="E10025"):
        check(content)
