"""No run in ONNX Runtime contradicts a size, rank, dtype or small constant that inference claims."""

import copy
import functools
import itertools
import multiprocessing
import re
import signal
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from random import Random

import numpy as np
import onnx
import pytest
from shape_claims import check_run, contradictions, inferred, runner, with_inputs
from shape_graphs import Graph, resized, with_other_attributes

from opfuse.core.graph import dims
from opfuse.core.graph.facts import FLOAT32, INT64, Facts
from opfuse.core.inference import trust
from support import model

CONSTANTS = {
    "v0": [0],
    "v1": [1],
    "v2": [2],
    "minus": [-1],
    "top": [2**63 - 1],
    "wide": [2**31 + 1],
    "zero": 0,
}
SIZES_OF_T = "s = Shape(t) "
STEP = "<body = step(int64 i, bool go) => (bool on, float[?, 2] o) { on = Identity(go) o = Neg(x) }>"

# Inputs, nodes and opset. Each runs with every size from 0 to 3 for each name.
TRAPS = [
    ("float[A, 2] x, float[B, 2] t", 'y = Einsum<equation = "ij,ij->ji">(x, t)', 19),
    ("float[1, A] x, float[3] t", 'y = Einsum<equation = "i...,i->...i">(x, t)', 19),
    ("float[A, 3] x, float[B, C] t", "y = Concat<axis = 0>(x, t) z = Concat<axis = 0>(t, x)", 19),
    ("float[A, 1] x, float[B, C] t", "y = PRelu(x, t)", 19),
    ("float[2] x, float[A, 2] t", "y = PRelu(x, t)", 19),
    ("float[A, 20] x", "f = Constant<value_floats = [1.0, 0.35]>() y = Resize(x, , f)", 19),
    ("float[1, 2, 4] x, float[1, 2, A] t", "y = Attention<q_num_heads = 1, kv_num_heads = 1>(x, x, t)", 23),
    (
        "float[1, 1, 7] x",
        'y = AveragePool<kernel_shape = [2], dilations = [3], auto_pad = "SAME_LOWER">(x)',
        19,
    ),
    ("float[1, 1, 2] x", "y = MaxPool<kernel_shape = [4], strides = [2], ceil_mode = 1>(x)", 19),
    ("float[1, 1, 5] x", 'y = MaxPool<kernel_shape = [3], pads = [2, 1], auto_pad = "VALID">(x)', 19),
    (
        "float[1, 1, 3] x",
        'y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [3], output_padding = [2]>(x, x)',
        19,
    ),
    ("float[1, 1, A] x, float[1, 1, 3] t", "y = Conv<strides = [2], pads = [1, 0]>(x, t) z = Conv(x, t)", 19),
    ("float[1, 1, A] x, float[1, 1, 3] t", 'y = Conv<strides = [2], auto_pad = "SAME_UPPER">(x, t)', 19),
    ("float[1, 1, A] x, float[1, 2, 3] t", "y = ConvTranspose<strides = [2], pads = [2, 1]>(x, t)", 19),
    ("float[A, 1, B] x", "y, i = MaxPool<kernel_shape = [4], strides = [3], pads = [1, 1]>(x)", 19),
    ("float[A, 1, B] x", "y = AveragePool<kernel_shape = [2], pads = [1, 0]>(x)", 19),
    ("float[A, 1, B] x", "y = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)", 19),
    ("float[A, B, C] x", "f = Constant<value_floats = [4.0, 0.5, 1.5]>() y = Resize(x, , f)", 19),
    ("float[1, A] x, float[2] t", "n = Squeeze(v1) y = STFT(x, n, t) z = STFT<onesided = 0>(x, n, t)", 19),
    ("float[1, 2, 3, 1] x", "y = DFT<onesided = 1>(x)", 17),
    ("float[1, 2, 3, 1] x", "y = DFT<onesided = 1>(x)", 20),
    ("float[A] t", "n = Size(t) y = HannWindow(n)", 19),
    ("float[1, 1, 3] x", "y = ConvTranspose<output_shape = [2]>(x, x)", 19),
    ("float[A, B] x, float[C] t", SIZES_OF_T + "u = Concat<axis = 0>(s, minus) y = Reshape(x, u)", 19),
    (
        "float[A, B] x, float[C] t",
        SIZES_OF_T + "u = Concat<axis = 0>(minus, s) y = Reshape<allowzero = 1>(x, u)",
        19,
    ),
    (
        "float[A, B, 2] t",
        SIZES_OF_T + "x = Flatten<axis = 2>(t) y = Reshape(x, s) z = Flatten(y) w = Add(y, t)",
        19,
    ),
    ("float[A] t", SIZES_OF_T + "u = Concat<axis = 0>(s, top, wide) y = Cast<to = 6>(u)", 19),
    ("float[A] t", SIZES_OF_T + "u = Mul(s, wide) y = Cast<to = 6>(u) v = Add(s, top) z = Less(v, v0)", 19),
    ("float[A, 2] x, float[B] t", f'n = Size(t) y = Loop(n, "") {STEP}', 19),
]


def sizes_in(shapes):
    names = sorted({size for shape in shapes.values() for size in shape if isinstance(size, str)})
    for numbers in itertools.product(range(4), repeat=len(names)):
        yield dict(zip(names, numbers, strict=True))


def declared_shapes(proto):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in proto.graph.input
    }


def ones(shapes, sizes):
    return {name: np.ones([sizes.get(d, d) for d in shape], "f") for name, shape in shapes.items()}


@pytest.mark.parametrize(("inputs", "body", "opset"), TRAPS)
def test_known_traps(inputs, body, opset):
    proto = model(f"({inputs}) => () {{ {body} }}", opset, **CONSTANTS)
    run, shapes = runner(proto), declared_shapes(proto)
    runs = [(values, sizes) for sizes in sizes_in(shapes) if (values := run(ones(shapes, sizes)))]
    assert runs
    # What ONNX's own inference wrote into a file does not bring its mistakes back.
    for claims in inferred(proto), inferred(onnx.shape_inference.infer_shapes(proto, data_prop=True)):
        assert [text for values, sizes in runs for text in contradictions(claims, values, sizes)] == []


@pytest.mark.parametrize(
    "claim",
    [
        Facts(INT64),
        Facts(FLOAT32, (2,)),
        Facts(FLOAT32, (2, dims.named("N") + 1)),
        Facts(FLOAT32, (dims.unknown(),) * 2),
        Facts(FLOAT32, (2, 3), np.zeros((2, 3), "f")),
    ],
)
def test_a_false_claim_is_noticed(claim):
    assert contradictions({"y": claim}, {"y": np.ones((2, 3), "f")}, {"N": 3})


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.shapes)], ids=["few", "many"]
)
def test_generated_graphs(seeds):
    runs = 0
    for seed in seeds:
        random = Random(seed)
        graph = Graph(random)
        proto = graph.grow(8)
        run, claims = runner(proto), inferred(with_inputs(proto, {}))
        feed = graph.feed(graph.sizes)
        if values := run(feed):
            assert check_run(proto, feed, values, random) == [], seed
        for _ in range(12):
            sizes = {name: random.choice((0, 1, 2, size, size)) for name, size in graph.sizes.items()}
            if values := run(graph.feed(sizes)):
                runs += 1
                assert contradictions(claims, values, sizes) == [], seed
    assert runs > 5 * len(seeds)


# Operators that ONNX has no node test for, or none that ONNX Runtime can run.
MORE_CASES = [
    "y = GlobalLpPool(x)",
    "y = Bernoulli(x) z = RandomNormalLike(x) w = RandomUniformLike(x)",
    "y = RandomNormal<shape = [2, 0]>() z = RandomUniform<shape = [3]>()",
    "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, zero) n = SequenceLength(s)",
    "n = Squeeze(v2) s = SplitToSequence<axis = 1, keepdims = 0>(x, n) l = Squeeze(minus) y = SequenceAt(s, l)",
    "t = Transpose(x) s = SequenceConstruct(x, t) e = SequenceErase(s, zero) y = SequenceAt(e, zero)",
    "t = Transpose(x) s = SequenceConstruct(x) e = SequenceInsert(s, t, zero) y = SequenceAt(e, zero)",
    "s = SequenceEmpty() e = SequenceInsert(s, x) y = ConcatFromSequence<axis = 0, new_axis = 1>(e)",
    "f = Flatten(x) y = Multinomial<sample_size = 3>(f)",
    "u = Unsqueeze(x, v0) r = Constant<value = float[1, 5] {0, 0, 0, 1, 1}>() "
    "y = MaxRoiPool<pooled_shape = [2, 2]>(u, r)",
    "o = Optional(x) y = OptionalGetElement(o)",
]


@functools.cache
def collected():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def node_cases():
    """ONNX's node tests as a model and a feed, in an older opset if ONNX Runtime cannot run theirs."""
    for case in collected():
        proto = copy.deepcopy(case.model)
        proto.ir_version = min(proto.ir_version, 11)
        feed = dict(zip((value.name for value in proto.graph.input), case.data_sets[0][0], strict=True))
        for name, value in feed.items():
            if isinstance(value, onnx.TensorProto | np.generic):
                feed[name] = (
                    np.asarray(value) if isinstance(value, np.generic) else onnx.numpy_helper.to_array(value)
                )
        for opset in proto.opset_import:
            while not opset.domain and opset.version > 21 and runner(proto)(feed) is None:
                opset.version = 25 if opset.version > 25 else 21
        yield case.name, proto, feed
    for body in MORE_CASES:
        yield (
            body,
            model(f"(float[2, 3, 4] x) => () {{ {body} }}", 19, **CONSTANTS),
            ones({"x": (2, 3, 4)}, {}),
        )


def operators_of(proto):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in proto.graph.node}


@pytest.fixture(scope="module")
def cases():
    return list(node_cases())


@pytest.mark.shapes
def test_node_tests(cases):
    wrong, checked = [], set()
    for name, proto, feed in cases:
        if values := runner(proto)(feed):
            wrong += [f"{name}: {text}" for text in check_run(proto, feed, values, Random(name))]
            checked |= operators_of(proto)
    assert wrong == []
    assert trust.SIZES - checked == set()


# GatherND's rank depends on a size of its indices, and a reduction's several axes may repeat one.
# Scan lacks its rank only in opset 8. The shape that an input declares inside an optional is not used.
WITHOUT_RANKS = {"GatherND", "OptionalGetElement", "ReduceLogSum", "Scan"}


@pytest.mark.shapes
def test_symbolic_sizes_cost_no_rank():
    """The tests' own results are the yardstick here, since ONNX Runtime lacks the newest operators."""
    lost, checked = set(), set()
    for case in collected():
        [first, *others] = case.model.graph.node
        if others or first.domain:
            continue
        given, results = case.data_sets[0]
        shapes = {
            value.name: [
                f"{value.name}_{axis}" if array.ndim > 1 else size for axis, size in enumerate(array.shape)
            ]
            for value, array in zip(case.model.graph.input, given, strict=True)
            if isinstance(array, np.ndarray) and value.type.HasField("tensor_type")
        }
        claims = inferred(with_inputs(case.model, shapes))
        for value, array in zip(case.model.graph.output, results, strict=True):
            if isinstance(array, np.ndarray) and value.type.HasField("tensor_type"):
                claim = claims[value.name]
                assert claim.rank in (None, array.ndim), case.name
                (lost if claim.rank is None else checked).add(first.op_type)
    assert lost == WITHOUT_RANKS
    assert trust.RANKS - checked <= {word for body in MORE_CASES for word in re.findall(r"\w+", body)}


def has_schema(proto):
    """An operator that ONNX Runtime lacks was tried in older opsets, where it may not exist."""
    [node] = proto.graph.node
    version = next(each.version for each in proto.opset_import if each.domain == node.domain)
    return onnx.defs.has(node.op_type, version, node.domain)


def check_variants(name, proto, feed):
    random, wrong, runs = Random(name), [], 0
    for variant in range(4 if len(proto.graph.node) == 1 and has_schema(proto) else 1):
        changed = with_other_attributes(proto, random) if variant else proto
        run, last = runner(changed), feed
        for attempt in range(6):
            if values := run(tried := resized(last, random) if attempt else last):
                last, runs = tried, runs + 1
                wrong += [f"{name}: {text}" for text in check_run(changed, tried, values, random)]
    return wrong, runs


@pytest.mark.shapes
def test_node_tests_with_other_sizes_and_attributes(cases):
    by_operator = defaultdict(list)
    for name, proto, feed in cases:
        if len(proto.graph.node) == 1 or name in MORE_CASES:
            by_operator[frozenset(operators_of(proto))].append((name, proto, feed))
    chosen = [case for group in by_operator.values() for case in Random(0).sample(group, min(len(group), 2))]
    wrong, runs = [], 0
    for case in chosen:
        # Some kernels divide by a size of 0, which ends the process and proves nothing. The alarm ends a hang.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.alarm, (60,)) as pool:
            try:
                found, count = pool.submit(check_variants, *case).result()
            except BrokenProcessPool:
                continue
        wrong, runs = wrong + found, runs + count
    assert wrong == []
    assert runs > 4 * len(chosen)
