"""Random graphs around each pattern. Whatever is fused or declined, every back end gives the original's answer."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import opfuse
from support import TYPE_NAMES, assert_same, labels, model, normal

thorough = settings(max_examples=150)
dtypes = st.sampled_from([np.float32, np.float32, np.float16])


def tensor(dtype, shape):
    return f"{TYPE_NAMES[dtype]}[{', '.join(map(str, shape))}]" if shape else TYPE_NAMES[dtype]


def either_order(draw, op_type, a, b):
    return f"{op_type}({', '.join(draw(st.permutations([a, b])))})"


def check(original, feed, dtype):
    tolerance = 1e-4 if dtype is np.float32 else 3e-2
    result = opfuse.optimize(original, verify=False, passes=["default", "scale-no-bias"])
    expanded = opfuse.expand(result.model).model
    assert_same(original, result.model, feed, tolerance=tolerance)
    assert_same(original, expanded, feed, tolerance=tolerance)
    assert not opfuse.optimize(result.model, verify=False).report.fused
    return result.report


@thorough
@given(st.data(), dtypes, st.sampled_from([7, 11, 13, 18, 21]))
def test_arithmetic(data, dtype, opset):
    draw = data.draw
    full = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))

    def some_shape():
        return [draw(st.sampled_from([size, size, 1])) for size in full][draw(st.integers(0, len(full))) :]

    shapes = {"x": draw(st.sampled_from([full, full, some_shape()])), "s": some_shape()}
    shapes["b"] = draw(st.sampled_from([shapes["s"], shapes["s"], some_shape()]))
    arrays = {
        name: np.asarray(np.abs(normal(*shape, seed=ord(name))) + 0.5, dtype)
        for name, shape in shapes.items()
    }
    feed = {name: arrays.pop(name) for name in "xsb" if name == "x" or draw(st.booleans())}
    inputs = [
        f"{tensor(dtype, [draw(st.sampled_from([size, size, f'd{size}', '?'])) for size in array.shape])} {name}"
        for name, array in feed.items()
    ]
    first, second = draw(st.sampled_from([("Mul", "Add"), ("Mul", "Sub"), ("Sub", "Div"), ("Div", "Add")]))
    body = f"""p = {either_order(draw, first, "x", "s")} q = {draw(st.sampled_from(["Identity", "Identity", "Abs"]))}(p)
        y = {either_order(draw, second, "q", "b") if second != "Div" else "Div(q, b)"}"""
    rank = {"p": max(len(shapes["x"]), len(shapes["s"])), "y": max(map(len, shapes.values()))}
    outputs = [
        f"{tensor(dtype, '?' * rank[name])} {name}" for name in draw(st.sampled_from(["y", "y", "yp"]))
    ]
    check(
        model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", opset, **arrays), feed, dtype
    )


@thorough
@given(st.data(), dtypes, st.sampled_from([13, 17, 18, 21]), st.booleans(), st.booleans())
def test_losses(data, dtype, opset, has_head, keep):
    draw = data.draw
    grid = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    classes, rank = draw(st.sampled_from([1, 2, 3, 19])), len(grid) + 1
    names = [draw(st.sampled_from([size, f"d{axis}"])) for axis, size in enumerate(grid)]
    # A reduction over the wrong axis is a near miss.
    axis = draw(st.sampled_from([-1, -1, -1, rank - 1, 0]))

    def reduce(op_type, result, value):
        by_input = opset >= 18 or op_type == "ReduceSum"
        call = f"{op_type}<keepdims = {int(keep)}" + (
            f">({value}, axes)" if by_input else f", axes = [{axis}]>({value})"
        )
        return f"{result} = {call}" if keep else f"{result}0 = {call} {result} = Unsqueeze({result}0, axes)"

    def pick(value):
        return f"c = Unsqueeze(t, last) k = GatherElements<axis = -1>({value}, c)"

    shifted = (
        f"{reduce('ReduceMax', 'm', 'x')} z = Sub(x, m) e = Exp(z) {reduce('ReduceSum', 's', 'e')} l = Log(s)"
    )
    order = [0, rank - 1, *range(1, rank - 1)]
    reduction = draw(st.sampled_from(["sum", "mean"]))
    body, wide, result_rank = draw(
        st.sampled_from(
            [
                (f"w = LogSoftmax<axis = {axis}>(x) {pick('w')} y = Neg(k)", "w", rank),
                (
                    f"{reduce('ReduceLogSumExp', 'l', 'x')} {pick('x')} y = {either_order(draw, 'Sub', 'l', 'k')}",
                    "x",
                    rank,
                ),
                (f"{shifted} {pick('z')} y = {either_order(draw, 'Sub', 'l', 'k')}", "e", rank),
                (
                    f"{shifted} {pick('z')} n = Neg(k) y = {either_order(draw, 'Add', 'l', 'n')} f = Div(e, s)",
                    "f",
                    rank,
                ),
                (
                    f'f = Transpose<perm = {order}>(x) y = SoftmaxCrossEntropyLoss<reduction = "{reduction}">(f, t)',
                    "f",
                    0,
                ),
            ]
        )
    )
    front = "x = Identity(h)"
    if has_head:
        front = draw(st.sampled_from(["x = MatMul(h, weight)", "a = MatMul(h, weight) x = Add(bias, a)"]))
    width, label_type = 5 if has_head else classes, draw(st.sampled_from([np.int64, np.int32]))
    outputs = f"{tensor(dtype, '?' * result_rank)} y" + f", {tensor(dtype, '?' * rank)} {wide}" * draw(
        st.booleans()
    )
    original = model(
        f"({tensor(dtype, [*names, width])} h, {tensor(label_type, names)} t) => ({outputs}) {{ {front} {body} }}",
        opset,
        **{
            "axes": [axis],
            "last": [-1],
            "weight": normal(5, classes, dtype=dtype),
            "bias": normal(classes, dtype=dtype),
        },
    )
    feed = {
        "h": normal(*grid, width, dtype=dtype),
        "t": labels(2 * classes, *grid, dtype=label_type) - classes,
    }
    report = check(original, feed, dtype)
    assert report.fused or report.declined or axis == 0
