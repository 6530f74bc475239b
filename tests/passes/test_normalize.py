import numpy as np
import pytest

from support import TYPE_NAMES, declined, fuse, model, normal, operators

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def chain(body, dtype=np.float32, mean=MEAN, std=STD, **more):
    weights = {name: np.array(values, dtype) for name, values in {"mean": mean, "std": std, **more}.items()}
    tensor = f"{TYPE_NAMES[dtype]}[N, 3]"
    return model(f"({tensor} x) => ({tensor} y) {{ {body} }}", **weights)


NORMALISE = "c = Sub(x, mean) y = Div(c, std)"


@pytest.mark.parametrize(
    "body",
    [
        NORMALISE,
        "u = Div(x, k) c = Sub(u, mean) y = Div(c, std)",
        "c = Sub(mean, x) y = Mul(std, c)",
        "c = Sub(x, mean) y = Div(c, k)",
        "d = Div(x, std) y = Add(mean, d)",
        "v = Add(std, k) r = Sqrt(v) c = Sub(x, mean) i = Identity(c) y = Div(i, r)",
    ],
)
def test_a_harmless_chain_becomes_one_scale(body):
    assert operators(fuse(chain(body, k=255), {"x": normal(50, 3)}, tolerance=2e-6).model) == {"Scale": 1}


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (chain(NORMALISE, mean=[1e5, 0, 0]), "would round too much"),
        (chain(NORMALISE, mean=[np.nan, 0, 0]), "would round too much"),
        (chain(NORMALISE, std=[1, 0, 1]), "zero, tiny, huge"),
        (chain(NORMALISE, std=[1, np.inf, 1]), "zero, tiny, huge"),
        (chain(NORMALISE, np.float16), "16 bits"),
        (chain(NORMALISE, mean=0.5, std=2), "scalar"),
        # Adding and subtracting 1.5 * 2^23 rounds to an integer on purpose.
        (chain("a = Div(x, std) b = Add(a, k) y = Sub(b, k)", k=12582912), "would round too much"),
    ],
)
def test_declines_what_could_change_a_result(original, reason):
    assert reason in declined(original)


@pytest.mark.parametrize("reader", ["y = Sqrt(n)", "m = Mul(n, n) i = Cast<to = 6>(m) y = Cast<to = 1>(i)"])
def test_declines_where_the_last_bit_could_show(reader):
    assert "last bit" in declined(chain(f"c = Sub(x, mean) n = Div(c, std) {reader}"))


def test_float16_constants_that_fold_exactly():
    original = chain(NORMALISE, np.float16, [0.5] * 3, [0.5] * 3)
    assert fuse(original, {"x": normal(9, 3, dtype=np.float16)}, tolerance=2e-3).report.fused


def test_dividing_by_x_is_no_step():
    declined(chain("c = Sub(x, mean) y = Div(std, c)"))


def test_a_linear_layer_keeps_its_bias():
    declined(chain("h = MatMul(x, w) c = Add(h, mean) y = Mul(c, std)", w=np.eye(3)))


def test_the_chain_starts_after_a_shared_value():
    body = "u = Div(x, k) c = Sub(u, mean) n = Div(c, std) y = Max(n, u)"
    assert operators(fuse(chain(body, k=255), {"x": normal(4, 3)}).model) == {"Div": 1, "Scale": 1, "Max": 1}


@pytest.mark.parametrize(
    "body",
    [
        "c = Sub(x, column) y = Div(c, row)",
        "c = Div(x, row) d = Sub(c, column) y = Mul(d, row)",
        "table = Mul(column, row) c = Sub(x, row) y = Div(c, table)",
        "table = Expand(row, sizes) c = Sub(x, table) y = Div(c, row)",
    ],
)
def test_rows_and_columns_are_not_folded_into_tables(body):
    weights = {
        "column": np.full((50, 1), 2, np.float32),
        "row": np.full(60, 3, np.float32),
        "sizes": [50, 60],
    }
    assert "larger than" in declined(
        model(f"(float[N, 50, 60] x) => (float[N, 50, 60] y) {{ {body} }}", **weights)
    )


def test_a_table_that_the_model_already_stores_is_folded():
    original = model(
        f"(float[N, 50, 60] x) => (float[N, 50, 60] y) {{ {NORMALISE} }}",
        mean=normal(50, 60),
        std=np.full(60, 3, np.float32),
    )
    assert operators(fuse(original, {"x": normal(2, 50, 60)}).model) == {"Scale": 1}


def test_empty_constants_are_declined():
    original = model(f"(float[N, 0] x) => (float[N, 0] y) {{ {NORMALISE} }}", mean=normal(0), std=normal(0))
    assert "empty" in declined(original)
