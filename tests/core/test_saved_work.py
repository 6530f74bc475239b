"""What the optimiser skips or remembers must not show in its answers, nor in its caller's process."""

import gc

import onnx_ir as ir
import pytest

import opfuse
from opfuse.core import progress
from opfuse.core.building.builder import Builder
from opfuse.core.expressions import reading
from opfuse.core.graph import dims
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Facts, set_facts
from opfuse.core.operators.operator import FusedNode, Operator
from opfuse.custom_ops.scale import SCALE
from opfuse.errors import OpfuseError
from support import model, normal


def layer():
    text = "(float[N, 4] x) => (float[N, 4] y) { p = Mul(x, s) a = Add(p, s) t = Tanh(a) y = Neg(t) }"
    return model(text, s=normal(4))


def value(*shape, dtype=FLOAT32):
    made = ir.Value()
    set_facts(made, Facts(dtype, shape))
    return made


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("is_on", [False, True])
def test_the_collector_rests_during_the_passes_and_is_left_as_it_was(is_on, verify):
    states = {}
    token = progress.listener.set(lambda step: states.setdefault(step, gc.isenabled()))
    (gc.enable if is_on else gc.disable)()
    try:
        opfuse.optimize(layer(), verify=verify)
        assert gc.isenabled() == is_on
        with pytest.raises(OpfuseError):
            opfuse.optimize(b"no model", verify=verify)
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
        progress.listener.reset(token)
    assert states["Running the pass scale"] is False


def test_a_new_fused_node_is_checked_once(monkeypatch):
    shapes, check = [], Operator.check

    def noting(operator, inputs, attributes):
        if operator is SCALE:
            shapes.append(inputs[0].shape)
        return check(operator, inputs, attributes)

    monkeypatch.setattr(Operator, "check", noting)
    opfuse.optimize(layer(), verify=False)
    assert shapes.count((dims.named("N"), 4)) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.replace_input_with(1, value(5)),
        lambda node: set_facts(node.inputs[1], Facts(FLOAT32, (5,))),
        lambda node: node.attributes.add(ir.AttrInt64("axis", 0)),
        lambda node: node.resize_outputs(2),
        lambda node: setattr(node, "op_type", "RmsNorm"),
    ],
    ids=["input", "facts", "attribute", "outputs", "operator"],
)
def test_a_changed_node_is_checked_again(change):
    [y] = Builder(18).fused(SCALE, value(3, 4), value(4), axis=1)
    assert FusedNode.of(y.producer()).attributes["axis"] == 1
    change(y.producer())
    with pytest.raises(OpfuseError):
        FusedNode.of(y.producer())


def test_nodes_are_of_one_kind_only_if_they_read_alike():
    b, x, other, half = Builder(18), value(3), value(7, 2), value(3, dtype=FLOAT16)
    results = [
        *(b.Mul(x, x), b.Mul(x, value(3)), b.Mul(other, other), b.Mul(half, half), b.Add(x, x)),
        *(b.Mul(x, 0.0), b.Mul(x, -0.0), b.Mul(other, 0.0), b.Pow(x, 2), b.Pow(x, 0.5)),
        *(b.Elu(x), b.Elu(x, alpha=0.5), b.cast(x, FLOAT16), b.Clip(x, 1), b.Clip(x, None, 1)),
    ]
    kinds = [reading.kind_of(each.producer()) for each in results]
    texts = [str(reading.read([each.producer()], [each], lambda _: True)[0]) for each in results]
    assert list(map(kinds.index, kinds)) == list(map(texts.index, texts))
