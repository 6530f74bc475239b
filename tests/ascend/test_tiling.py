import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opfuse.custom_ops.cross_entropy_loss import ascend as loss
from opfuse.custom_ops.linear_online_max_sum import ascend as head
from opfuse.custom_ops.scale import ascend as scale
from opfuse.hardware.chips import CHIPS
from support import labels, normal

WINDOW = {"axis": 0, "num_axes": 1, "scale_from_blob": True}
# A small buffer makes small tensors need many tiles.
chips = st.builds(
    lambda cores, ub: dataclasses.replace(CHIPS["Ascend910B3"], vector_cores=cores, ub_bytes=ub),
    st.integers(1, 9),
    st.integers(6000, 9000),
)


def loss_plan(chip, rows, width):
    return loss.plan(chip, (rows,), (rows,), (rows,), None, None, width and (rows, width))


def assert_sound(plan, chip):
    visits, work = np.zeros(plan.shape, int), [0] * plan.block_dim
    for tile in plan.tiles():
        visits[tile.index] += 1
        assert 0 < visits[tile.index].size <= plan.tile_length
        work[tile.core] += 1 if plan.unit == "tiles" else visits[tile.index].size
    assert (visits == 1).all()
    per_unit = 1 if plan.unit == "tiles" else math.prod(plan.shape[1:])
    assert work == [share * per_unit for share in plan.shares]
    assert plan.block_dim <= chip.vector_cores
    assert plan.tile_length * 4 <= plan.buffer_bytes[0]
    assert sum(plan.buffer_bytes) <= chip.usable_ub_bytes
    assert not any(size % 32 for size in plan.buffer_bytes)


@pytest.mark.parametrize(
    ("soc", "rows", "width", "block_dim", "fields"),
    [
        ("910B1", 1024, 4096, 48, [22, 21, 0, 0, 16, 22, 21, 0, 4096, 16000, 4096]),
        ("910B3", 8192, 32000, 40, [205, 204, 1, 1, 32, 77, 76, 2, 0, 16000, 32000]),
        ("910B1", 1024, None, 1, [1025, 1024, 0, 0, 0, 1025, 1024, 24288]),
        ("910B1", 1000000, None, 48, [20834, 20833, 0, 0, 16, 20834, 20833, 24288]),
    ],
)
def test_the_loss_matches_huaweis_tiling_code(soc, rows, width, block_dim, fields):
    plan = loss_plan(CHIPS[f"Ascend{soc}"], rows, width)
    assert (plan.is_estimate, plan.block_dim, list(plan.fields.values())) == (False, block_dim, fields)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((8, 64, 56, 56), [1, 5, 13, 4, 64, 104, 1, 40]),
        ((4096, 4096), [0, 3, 1366, 1, 64, 1366, 21, 22]),
        ((2, 100000), [1, 15872, 7, 4768, 14, 14, 1, 0]),
        ((3, 5), [0, 3, 1, 3, 1, 1, 1, 0]),
    ],
)
def test_scale_matches_huaweis_tiling_code(shape, fields):
    plan = scale.plan(CHIPS["Ascend950PR_9589"], shape, **WINDOW)
    assert (plan.is_estimate, list(plan.fields.values())[:8]) == (False, fields)


def test_unpublished_tilings_are_estimates():
    assert scale.plan(CHIPS["Ascend910B3"], (3, 5), **WINDOW).to_dict()["source"] == "estimate"
    assert loss_plan(CHIPS["Ascend950PR_9589"], 8, 8).is_estimate


def test_busy_share():
    assert loss_plan(CHIPS["Ascend910B3"], 50, 8).busy_share == 50 / 80


@given(chips, st.lists(st.sampled_from([0, 1, 2, 7, 31]), max_size=2), st.integers(1, 900), st.data())
def test_scale_twin(chip, leading, last, data):
    shape = (*leading, last)
    axis = data.draw(st.integers(0, len(shape) - 1))
    count = data.draw(st.integers(1, len(shape) - axis))
    x, factor, bias = (
        normal(*shape),
        normal(*shape[axis : axis + count]),
        normal(*shape[axis : axis + count], seed=1),
    )
    plan = scale.plan(chip, shape, axis=axis, num_axes=count, scale_from_blob=True)
    assert_sound(plan, chip)
    spread = (..., *[None] * (len(shape) - axis - count))
    np.testing.assert_array_equal(plan.execute(x, factor, bias)[0], x * factor[spread] + bias[spread])


@given(chips, st.integers(0, 40), st.none() | st.integers(1, 900))
def test_loss_twin(chip, rows, width):
    rows *= 1 if width else 500
    maximum, total, predicted = normal(rows), np.abs(normal(rows, seed=1)), normal(rows, seed=2)
    logits = width and normal(rows, width)
    plan = loss_plan(chip, rows, width)
    assert_sound(plan, chip)
    results = plan.execute(maximum, total, predicted, None, None, logits)
    np.testing.assert_allclose(results[0], np.log(total.astype(float)) - predicted, atol=1e-5)
    if width:
        expected = np.exp(logits.astype(float) - maximum[:, None]) / total[:, None]
        np.testing.assert_allclose(results[1], expected, rtol=1e-5)


@given(chips, st.integers(0, 90), st.integers(1, 200), st.integers(0, 9))
def test_head_twin(chip, rows, classes, start):
    x, w, target = normal(rows, 3), normal(classes, 3, seed=1), labels(classes + 12, rows)
    plan = head.plan(chip, x.shape, w.shape, vocab_start_index=start, vocab_end_index=start + classes)
    assert_sound(plan, chip)
    logits, owned = x.astype(float) @ w.T, (target >= start) & (target < start + classes)
    shifted = logits - logits.max(1, keepdims=True)
    predicted = shifted[range(rows), (target - start) * owned] * owned
    for got, want in zip(
        plan.execute(x, w, target), (logits.max(1), np.exp(shifted).sum(1), predicted), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
