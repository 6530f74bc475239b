"""A damaged model is refused while it is read, by name."""

import random

import onnx
import pytest

import opfuse
from support import model, normal


def classifier():
    return model(
        """(float[N, 4] x, int64[N] t) => (float loss) {
            [first] p = Mul(x, s) y = Add(p, s) z = MatMul(y, w)
            loss = SoftmaxCrossEntropyLoss<reduction = "mean">(z, t) }""",
        s=normal(4),
        w=normal(4, 3),
    )


def change(part, **fields):
    def edit(graph):
        for name, value in fields.items():
            part(graph).ClearField(name)
            part(graph).MergeFrom(type(part(graph))(**{name: value}))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (change(lambda g: g.initializer[0], raw_data=None, float_data=[1.0]), "'s' does not fit its shape"),
        (change(lambda g: g.initializer[0], data_type=0), "'s' has no known dtype"),
        (change(lambda g: g.initializer[0], dims=[-2, -2]), "impossible shape"),
        (change(lambda g: g.node[3].attribute[0], type=None), "'reduction' without a type"),
        (change(lambda g: g.node[3].attribute[0], type="INT"), "'reduction' of type STRING"),
        (change(lambda g: g.node[3].attribute[0], s=b"m\xe9an"), "not UTF-8"),
        (change(lambda g: g.node[0], input=["x"]), "Mul 'first' cannot take 1 input"),
        (change(lambda g: g.node[0], input=["x", ""]), "lacks an input"),
        (change(lambda g: g.node[0], input=["x", "line\nbreak"]), "which nothing defines"),
        (change(lambda g: g.node[0], op_type="Concat"), "needs an attribute 'axis'"),
        (change(lambda g: g.input[1], name="x"), "two inputs called 'x'"),
    ],
)
def test_one_line_names_the_file_and_the_fault(cli, damage, cause):
    damage((proto := classifier()).graph)
    onnx.save(proto, "bad.onnx")
    done = cli("inspect", "bad.onnx")
    assert (done.status, done.err.count("\n"), done.err.count("bad.onnx")) == (2, 1, 1)
    assert cause in done.err


@pytest.mark.parametrize("text", [b"first", b"MatMul", b"reduction", b"about"])
def test_text_that_is_not_utf8(text):
    (proto := classifier()).graph.initializer[0].doc_string = "about"
    with pytest.raises(opfuse.OpfuseError, match="not UTF-8"):
        opfuse.optimize(proto.SerializeToString().replace(text, b"\xdf" + text[1:]))


def test_a_changed_byte_gives_a_result_or_a_refusal():
    whole, dice, refused = classifier().SerializeToString(), random.Random(0), 0
    for position in range(0, len(whole), 2):
        try:
            opfuse.optimize(whole[:position] + dice.randbytes(1) + whole[position + 1 :], verify=False)
        except opfuse.OpfuseError:
            refused += 1
    assert 0 < refused < len(whole) // 2
