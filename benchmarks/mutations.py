"""How many broken models `opfuse verify` catches.

    python benchmarks/mutations.py FOLDER [--each N]

Each MODEL.onnx in the folder is fused, and then broken in N small ways. MODEL.npz holds real inputs, under the
keys in/NAME. They decide whether a mutant changes a result; the verifier never sees them.
"""

import argparse
import functools
import multiprocessing
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import opfuse
from opfuse.core.io import protos
from opfuse.runtime.runner import Runner

_OTHER_OPERATOR = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Less": "Greater", "And": "Or"}


def _swap_operands(model: onnx.ModelProto, node: onnx.NodeProto, chance: random.Random) -> str:
    if len(node.input) < 2:
        return ""
    first, second = chance.sample(range(len(node.input)), 2)
    node.input[first], node.input[second] = node.input[second], node.input[first]
    return f"operands {first} and {second} swapped"


def _change_operator(model: onnx.ModelProto, node: onnx.NodeProto, chance: random.Random) -> str:
    if node.op_type not in _OTHER_OPERATOR:
        return ""
    node.op_type = _OTHER_OPERATOR[node.op_type]
    return "made another operator"


def _change_attribute(model: onnx.ModelProto, node: onnx.NodeProto, chance: random.Random) -> str:
    numbers = [each for each in node.attribute if each.type in (each.INT, each.FLOAT) or each.ints]
    if not numbers:
        return ""
    attribute = chance.choice(numbers)
    if attribute.type == attribute.INT:
        attribute.i += chance.choice([-1, 1])
    elif attribute.type == attribute.FLOAT:
        attribute.f *= 2
    elif len(attribute.ints) > 1:
        attribute.ints[-2:] = attribute.ints[:-3:-1]
    else:
        attribute.ints[0] += chance.choice([-1, 1])
    return f"{attribute.name} changed"


def _change_constant(model: onnx.ModelProto, node: onnx.NodeProto, chance: random.Random) -> str:
    stored = {each.name: each for graph in protos.graphs(model) for each in graph.initializer}
    for each in protos.nodes(model):
        if each.op_type == "Constant" and each.attribute[0].name == "value":
            stored[each.output[0]] = each.attribute[0].t
    names = [name for name in node.input if name in stored and np.prod(stored[name].dims)]
    if not names:
        return ""
    tensor = stored[name := chance.choice(names)]
    array = numpy_helper.to_array(tensor).copy()
    place = np.unravel_index(chance.randrange(array.size), array.shape)
    if array.dtype.kind == "b":
        array[place] = not array[place]
    elif array.dtype.kind in "iu":
        array[place] ^= 1
    elif chance.random() < 0.5:
        array[place] = array[place] * 2 + 1
    else:
        array[...] = array * chance.choice([-1, 0.5, 1.1, 1.01])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return f"'{name}' changed"


_MUTATIONS: list[Callable[[onnx.ModelProto, onnx.NodeProto, random.Random], str]] = [
    _swap_operands,
    _change_operator,
    _change_attribute,
    _change_constant,
]


def mutants(
    original: onnx.ModelProto, fused: onnx.ModelProto, count: int
) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Every other one is broken at a node that fusing wrote, function bodies included."""
    chance, seen = random.Random(0), {fused.SerializeToString()}
    old = {(node.op_type, *node.output) for node in protos.nodes(original)}
    for attempt in range(40 * count):
        mutant = onnx.ModelProto.FromString(fused.SerializeToString())
        nodes = list(protos.nodes(mutant))
        new = [node for node in nodes if (node.op_type, *node.output) not in old]
        node = chance.choice(new if new and attempt % 2 else nodes)
        where = f"{node.op_type} '{node.output[0]}'"
        with np.errstate(all="ignore"):
            what = chance.choice(_MUTATIONS)(mutant, node, chance)
        if (data := mutant.SerializeToString()) not in seen:
            seen.add(data)
            yield f"{where}: {what}", mutant
        if len(seen) > count:
            return


def _results(model: onnx.ModelProto, feed: Mapping[str, Any]) -> list[np.ndarray]:
    return [each for backend in ("native", "portable") for each in Runner(model, backend, 1)(feed).values()]


def _differs(want: np.ndarray, got: np.ndarray, share: float) -> bool:
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return True
    want, got = want.astype(np.float64), got.astype(np.float64)
    size = np.abs(want[np.isfinite(want)])
    return not np.allclose(got, want, share, share * (np.median(size) if size.size else 0), equal_nan=True)


def _passes(original: onnx.ModelProto, other: onnx.ModelProto) -> bool:
    try:
        return opfuse.verify(original, other).status == "passed"
    except opfuse.OpfuseError:
        return False


def _judge(
    original: onnx.ModelProto,
    mutant: onnx.ModelProto,
    feed: Mapping[str, Any],
    expected: list[np.ndarray],
    share: float,
) -> str:
    try:
        actual = _results(mutant, feed)
    except opfuse.OpfuseError:
        return "does not run"
    if not any(_differs(want, got, share) for want, got in zip(expected, actual, strict=True)):
        return "changes nothing"
    return "MISSED" if _passes(original, mutant) else "caught"


@functools.cache
def _child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _in_child(function: Callable[..., str], *arguments: Any) -> str:
    """Some broken models abort ONNX Runtime."""
    try:
        return _child().submit(function, *arguments).result()
    except BrokenProcessPool:
        _child.cache_clear()
        return "does not run"


def score(
    original: onnx.ModelProto, feed: Mapping[str, Any], count: int, run: Callable[..., str] = operator.call
) -> Iterator[tuple[str, str]]:
    """An outcome and its subject, for the unbroken model and then for each mutant."""
    fused = opfuse.optimize(original, verify=False).model
    yield "unbroken passed" if _passes(original, fused) else "UNBROKEN FAILED", ""
    try:
        expected = _results(fused, feed)
    except opfuse.OpfuseError:
        return
    inferred = onnx.shape_inference.infer_shapes(original).graph
    dtypes = {each.type.tensor_type.elem_type for each in (*inferred.value_info, *inferred.input)}
    share = (
        0.1 if onnx.TensorProto.BFLOAT16 in dtypes else 0.01 if onnx.TensorProto.FLOAT16 in dtypes else 2e-4
    )
    for what, mutant in mutants(original, fused, count):
        yield run(_judge, original, mutant, feed, expected, share), what


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", type=int, default=20, help="mutants of each model")
    parser.add_argument("--only", default="*", help="a pattern for the models' names")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for path in sorted(arguments.folder.glob(f"{arguments.only}.onnx")):
        stored = np.load(path.with_suffix(".npz")) if path.with_suffix(".npz").exists() else {}
        feed = {key.removeprefix("in/"): stored[key] for key in stored if key.startswith("in/")}
        for outcome, what in score(onnx.load(path), feed, arguments.each, _in_child):
            outcomes[outcome] += 1
            if outcome.isupper():
                print(f"{outcome}: {path.stem} {what}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items())))
    print(f"Caught {outcomes['caught'] / max(outcomes['caught'] + outcomes['MISSED'], 1):.2%}")


if __name__ == "__main__":
    main()
