"""Builds the Attention node of a site, in the layouts that leave the fewest nodes round it."""

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import FLOAT32, Facts, dtype_of, known_shape, set_facts, shape_of
from opfuse.core.patterns import views
from opfuse.core.patterns.axes import Axes
from opfuse.core.rules import Declined, Replacement, without
from opfuse.custom_ops.attention import ATTENTION
from opfuse.custom_ops.attention.body import transposed
from opfuse.custom_ops.attention.settings import LAYOUTS, STANDARD, permuted
from opfuse.passes.support.attention.frames import Frame, padded
from opfuse.passes.support.attention.layouts import Place, earlier_places, later_places
from opfuse.passes.support.attention.scores import Term, constant_factor
from opfuse.passes.support.attention.site import Matrices, Site
from opfuse.passes.support.reshaper import Reshaper, nonzero_before

_UNPROVEN = Declined(
    "the scores are reshaped, and their sizes are not proven to fit those of the other operands",
    "fix the input sizes with --dim",
)


class _UnprovenError(Exception):
    """The operands cannot be brought into this frame."""


def build(b: Builder, site: Site) -> Replacement | Declined:
    attempt = _Attention(b, site)
    for frame in attempt.frames():
        try:
            return attempt.build(frame)
        except _UnprovenError:
            continue
    return _UNPROVEN


def _native(layout: str) -> str:
    return layout if layout in LAYOUTS else STANDARD


class _Attention:
    def __init__(self, b: Builder, site: Site) -> None:
        self._b, self._site, self._scores = b, site, site.scores
        self._nonzero = nonzero_before(site.result.value)
        self._last_stage = len(site.scores.shapes) - 1

    def frames(self) -> list[Frame]:
        """If batch and heads share an axis, the query's Transpose can only go once they are taken apart."""
        frame = Frame.of(self._scores.shapes, self._nonzero)
        query = self._site.query
        if frame.shape[0] != 1 or list(query.axes) != [0, 1, 2]:
            return [frame]
        sizes = dict(zip("NSD", query.shape, strict=True))
        for place in earlier_places(Place(Axes.of(query.value, sizes, frame.filled), sizes), True):
            if place.axes.order == "NSND":
                return [frame.split(place.axes.pieces[0].size, place.axes.pieces[2].size), frame]
        return [frame]

    def _reshaper(self, sources: Iterable[ir.Value]) -> Reshaper:
        graph = self._site.result.value.graph
        assert graph is not None
        return Reshaper(self._b, self._nonzero, graph, sources)

    def build(self, frame: Frame) -> Replacement | Declined:
        b, site, scores = self._b, self._site, self._scores
        is_plain = frame.own_stage == 0 and not self._last_stage
        keeps_rows = frame.filled.size(site.at_softmax[-1]) == frame.filled.size(frame.shape[-1])
        if self._last_stage and not (keeps_rows and frame.keeps_matrices(site.at_end)):
            raise _UnprovenError
        query, key, value = self._operands(frame)
        ruler = self._reshaper([query.value, key.value, value.value, *(each.value for each in scores.terms)])
        scalings = [*query.scalings, *key.scalings]
        scale = scores.scale * np.prod([constant_factor(step) or 1.0 for step in scalings])
        if not all(1e-30 < abs(number) < 1e30 for number in (scale, scores.softcap or 1)):
            return Declined("the scale or the cap is too far from 1 to be applied in one step")

        q, k, v = (
            transposed(b, ruler.reshape(each.value, each.shape), each.layout, _native(each.layout))
            for each in (query, key, value)
        )
        for step in (each for each in scalings if constant_factor(each) is None):
            q = self._scaled(q, ruler.reshape(step.other, ()), step.node.op_type == "Div")
        for term in scores.factors:
            factor = ruler.reshape(fitted := self._fitted(term, frame, ruler), padded(known_shape(fitted)))
            q = self._scaled(q, transposed(b, factor, STANDARD, _native(query.layout)), term.times < 0)
        bias, second_bias = (self._bias(each, frame, ruler) for each in (scores.bias, scores.second_bias))
        dtypes = {dtype_of(each) for each in (q, k, v, bias, second_bias) if each}
        dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
        inputs = [b.cast(each, dtype) if each else None for each in (q, k, v, bias, second_bias)]
        inputs.insert(4, self._mask(frame, ruler))
        with np.errstate(over="ignore"):
            mask_value = float(np.float32(scores.mask_value))
        settings = {
            **{"scale": float(scale), "softcap": scores.softcap, "mask_value": mask_value},
            **{"causal": scores.causal, "nan_to_zero": scores.nan_to_zero, "heads_per_key": key.repeats("N")},
            "query_layout": _native(query.layout),
            "key_layout": _native(key.layout),
            "value_layout": _native(value.layout),
        }
        sizes = padded(site.result.shape)
        if not is_plain:
            sizes = known_shape(b.fused(ATTENTION, *inputs, **settings)[0])
        if len(sizes) > 4:
            raise _UnprovenError
        result = self._result(sizes, frame, ruler)
        [y] = b.fused(ATTENTION, *inputs, **settings, output_layout=_native(result.layout))
        set_facts(y, Facts(dtype, permuted(sizes, STANDARD, _native(result.layout))))
        y = b.cast(transposed(b, y, _native(result.layout), result.layout), dtype_of(result.value))
        replacement = {result.value: ruler.reshape(y, known_shape(result.value))}
        for place in query, key, value:
            # Only from its own source, since the other operands may depend on these sizes.
            replacement |= self._reshaper([place.value]).for_shape_readers(place.passed)
        reason = "the scores or the probabilities are also {}, so they would have to stay"
        answer = without(site.large, reason, replacement, ruler, also_measured=result.passed)
        if not isinstance(answer, Declined):
            b.keep_only(answer.values())
        return answer

    def _scaled(self, query: ir.Value, factor: ir.Value, divides: bool) -> ir.Value:
        dtype = dtype_of(query) if dtype_of(query) == dtype_of(factor) == FLOAT32 else FLOAT32
        operands = self._b.cast(query, dtype), self._b.cast(factor, dtype)
        return self._b.Div(*operands) if divides else self._b.Mul(*operands)

    def _fitted(self, term: Term, frame: Frame, ruler: Reshaper) -> ir.Value:
        if term.stage == frame.own_stage and len(known_shape(term.value)) <= 4:
            return term.value
        found = frame.fit(known_shape(term.value), term.stage)
        if found is None or not ruler.can_reshape(*found):
            raise _UnprovenError
        return ruler.reshape(self._expanded(term.value, found[0], ruler), found[1])

    def _expanded(self, x: ir.Value, shape: Shape, ruler: Reshaper) -> ir.Value:
        if padded(known_shape(x), len(shape)) == shape:
            return x
        if not ruler.knows(shape):
            raise _UnprovenError
        result = self._b.Expand(x, ruler.sizes(shape))
        set_facts(result, Facts(dtype_of(x), shape))
        return result

    def _bias(self, term: Term | None, frame: Frame, ruler: Reshaper) -> ir.Value | None:
        if term is None:
            return None
        narrow = views.origin(term.value, views.widened)
        bias = self._fitted(
            Term(narrow if shape_of(narrow) is not None else term.value, term.stage), frame, ruler
        )
        return bias if term.times == 1 else self._b.Mul(self._b.cast(bias, FLOAT32), float(term.times))

    def _mask(self, frame: Frame, ruler: Reshaper) -> ir.Value | None:
        term = self._scores.mask
        if term is None:
            return None
        if term.times > 0:
            return self._fitted(term, frame, ruler)
        if negation := graphs.producer(views.origin(term.value, views.copied), "Not"):
            return self._fitted(Term(graphs.operand(negation, 0), term.stage), frame, ruler)
        return self._b.Not(self._fitted(term, frame, ruler))

    def _place(self, matrices: Matrices, sizes: Shape, frame: Frame) -> Place:
        """The place at the product itself. `sizes` are batch, heads, sequence and head size."""
        *leading, rows, columns = matrices.axes
        if len(leading) == 2 and frame.own_stage is not None and not self._last_stage:
            names = dict(zip(leading, "BN", strict=True))
        else:
            used = [axis for axis in leading if axis is not None]
            if used and used != list(range(used[0], used[0] + len(used))):
                raise _UnprovenError
            names = dict.fromkeys(used[:1], "BN")
        names |= {rows: "S", columns: "D"}
        order = "".join(names.get(axis, "") for axis in range(len(known_shape(matrices.value))))
        named = dict(zip(STANDARD, sizes, strict=True))
        return Place(Axes.of(matrices.value, {name: named[name] for name in order}, frame.filled), named)

    def _start(self, matrices: Matrices, stage: int, sequence_axis: int, frame: Frame) -> Place:
        *leading, sequence, head_size = matrices.shape
        found = frame.fit((*leading, sequence, 1) if sequence_axis == 2 else (*leading, 1, sequence), stage)
        if found is None or list(found[0][:-2]) != leading:
            raise _UnprovenError
        return self._place(matrices, (*found[1][:2], found[1][sequence_axis], head_size), frame)

    def _best(self, start: Place, is_value: bool, query: Place | None) -> dict[Dim | None, Place]:
        """The best place for each number of heads that share one. Only beside a `query` may repeats go."""
        places = list(earlier_places(start, takes_scale=not is_value))
        ruler = self._reshaper([places[-1].value, self._site.query.value] if query else [places[-1].value])
        best: dict[Dim | None, Place] = {}
        for place in places:
            may_repeat = [
                name for name in "BN" if query and ruler.is_same((query.sizes[name],), (start.sizes[name],))
            ]
            count = place.repeats("N")
            if not place.layout or not isinstance(count, int) or place.repeats("B") is None:
                continue
            if "B" in place.axes.order and place.repeats("B") != 1:
                continue
            if any(place.repeats(name) != 1 for name in STANDARD if name not in may_repeat):
                continue
            is_better = count not in best or place.merit(ruler) > best[count].merit(ruler)
            if is_better and self._reshaper([place.value]).can_reshape(shape_of(place.value), place.shape):
                best[count] = place
        return best

    def _operands(self, frame: Frame) -> tuple[Place, Place, Place]:
        site = self._site
        query = self._start(site.query, 0, 2, frame)
        queries = self._best(query, False, None)
        keys = self._best(self._start(site.key, 0, 3, frame), False, query)
        values = self._best(self._start(site.value, self._last_stage, 3, frame), True, query)
        shared = [count for count in keys if count in values and isinstance(count, int)]
        if not queries or not shared:
            raise _UnprovenError
        return queries[1], keys[max(shared)], values[max(shared)]

    def _result(self, sizes: Shape, frame: Frame, ruler: Reshaper) -> Place:
        places = [
            place
            for place in later_places(self._place(self._site.result, sizes, frame))
            if place.layout and ruler.can_reshape(place.shape, shape_of(place.value))
        ]
        usable = list(itertools.takewhile(lambda place: self._is_measured(place, ruler), places))
        if not usable:
            raise _UnprovenError
        return max(usable, key=lambda place: place.merit(ruler))

    def _is_measured(self, place: Place, ruler: Reshaper) -> bool:
        """Whether the Shape nodes that read the values on the way can do without them."""
        return all(graphs.use_count(each) == 1 or ruler.knows(shape_of(each)) for each in place.passed)
