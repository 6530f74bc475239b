"""Row statistics against float64, with one that opfuse does not have, to show that it is one addition."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from opfuse.core.building.builder import Builder
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops._statistics.definitions import TOTAL

# sum(exp(s) * s), from which the entropy follows.
MOMENT = statistics.Statistic(
    compute=lambda shifted, *_: (np.exp(shifted) * shifted).sum(axis=1),
    body=lambda b, shifted, *_: b.reduce("ReduceSum", b.Mul(b.Exp(shifted), shifted), [1]),
    moved=lambda a, move: a.multiply(
        a.add(move.before[MOMENT], a.multiply(move.gap, move.before[TOTAL])), a.exp(move.gap)
    ),
    merged=lambda a, moments: a.sum_of_shards(moments),
)
WHICH = *statistics.STATISTICS, MOMENT
LOGITS = 3 * np.random.default_rng(0).standard_normal((4, 9), np.float32)
TARGET = np.array([0, 3, 4, 8])
SHARDS = range(4), range(4, 9)


def exact(shard, shift):
    logits = LOGITS[:, shard].astype(np.float64)
    rest = logits - shift[:, None]
    predicted = (rest * (TARGET[:, None] == np.array(shard))).sum(axis=1)
    return [logits.max(axis=1), np.exp(rest).sum(axis=1), predicted, (np.exp(rest) * rest).sum(axis=1)]


def in_nodes(b, shard):
    return statistics.of_value(b, b.constant(LOGITS[:, shard], None), b.constant(TARGET), shard, WHICH)


def run(b, results):
    for index, value in enumerate([*b.constants, *results]):
        value.name = f"v{index}"
    graph = ir.Graph([], results, nodes=b.nodes, initializers=b.constants, opset_imports={"": b.opset})
    proto = ir.to_proto(ir.Model(graph, ir_version=10))
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {})


@pytest.mark.parametrize("shard", SHARDS)
def test_numpy_and_nodes_give_a_shards_statistics(shard):
    owned, b = np.isin(TARGET, shard), Builder(18)
    forms = [each.compute for each in WHICH]
    arrays = statistics.of_array(LOGITS[:, shard].copy(), owned, (TARGET - shard.start) * owned, forms)
    for got in arrays, run(b, in_nodes(b, shard)):
        np.testing.assert_allclose(got, exact(shard, LOGITS[:, shard].max(axis=1)), rtol=1e-5)


@pytest.mark.parametrize("shard", SHARDS)
def test_another_shift(shard):
    shift, b = np.float32([7, 8, 9, 10]), Builder(18)
    owned = b.constant(np.isin(TARGET, shard), None)
    results = statistics.shifted(b, in_nodes(b, shard), b.constant(shift, None), owned, WHICH)
    np.testing.assert_allclose(run(b, results), exact(shard, shift), rtol=1e-5)


def test_shards_merge_into_the_whole():
    b = Builder(18)
    of_shards = zip(*(in_nodes(b, shard) for shard in SHARDS), strict=True)
    stacked = [b.Concat(*(b.unsqueeze(part, [0]) for part in parts), axis=0) for parts in of_shards]
    owned = b.constant([np.isin(TARGET, shard) for shard in SHARDS], None)
    results = statistics.merged(statistics.in_nodes(b), stacked, owned, WHICH)
    np.testing.assert_allclose(run(b, results), exact(range(9), LOGITS.max(axis=1)), rtol=1e-5)
