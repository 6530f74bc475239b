import json
import shlex
from html.parser import HTMLParser

import pytest

import opfuse
from opfuse.cli.options import parse_sizes
from opfuse.models import tiny_lm
from support import affine_model, fuse, model, normal, run_stock


def report_of(original, **options):
    return opfuse.optimize(original, verify=False, **options).report


def test_a_site_lists_its_nodes_and_bytes():
    data = json.loads(report_of(affine_model()).to_json())
    [site] = data["fused"]
    assert (data["format_version"], site["replaced_nodes"], site["bytes_removed"]) == (1, ["p", "y"], "48*N")
    assert report_of(affine_model(), dims={"N": 10}).fused[0].bytes_removed == 10 * 3 * 4 * 4


@pytest.mark.parametrize("rows", ["?", "N"])
def test_a_saving_without_a_formula_is_unknown_and_so_is_its_group(rows):
    report = report_of(
        model(
            f"""(float[5, 4] x, float[{rows}, 4] u) => (float[5, 4] y, float[{rows}, 4] v) {{
                p = Mul(x, s) y = Add(p, s) q = Mul(u, s) v = Add(q, s) }}""",
            s=normal(4),
        )
    )
    sizes = [site["bytes_removed"] for site in json.loads(report.to_json())["fused"]]
    assert sizes == [80, None if rows == "?" else "16*N"]
    for text in str(report), report.to_html():
        assert ("emoved an unknown amount of intermediates" in text) == (rows == "?")


def test_the_head_removes_the_logits():
    report = report_of(tiny_lm.build(), dims={"batch": 2, "seq": 3})
    assert report.fused[-1].bytes_removed == 2 * 3 * tiny_lm.VOCABULARY * 4


def test_repeats_are_one_line():
    body = " ".join(f"p{i} = Mul(h{i}, x) h{i + 1} = Add(p{i}, x)" for i in range(120))
    original = model(f"(float[N, 4] h0, float[N, 4] x) => (float[N, 4] h120) {{ {body} }}")
    assert [line[:20] for line in report_of(original, skip=["elementwise"]).decisions().splitlines()[1:]] == [
        "Left 120 look-alikes"
    ]


@pytest.mark.parametrize("dimension", ["C", "?"])
def test_following_the_hint_fuses_the_site(dimension):
    original = model(
        f"(float[N, {dimension}] x) => (float[N, 4] y) {{ p = Mul(x, s) y = Add(p, s) }}", s=normal(4)
    )
    [miss] = report_of(original).declined
    _, _, size = shlex.split(miss.hint)
    result = fuse(original, {"x": normal(2, 4)}, dims=parse_sizes([size]))
    assert result.report.fused
    with pytest.raises(Exception, match="invalid dimensions"):
        run_stock(result.model, {"x": normal(2, 1)})


def test_html_keeps_names_as_text_and_needs_no_other_file():
    name = '</td><script src="x">&amp;'
    original = affine_model()
    original.graph.node[1].name = original.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(report_of(original).to_html())
    assert not {"script", "src", "href", "link"} & set(tags)
    assert tags.count("svg") == 2
    assert {name, "Mul", "Add", "Scale"} <= set(texts)
