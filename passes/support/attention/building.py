"""Builds the Attention node of a site."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, Facts, dtype_of, known_shape, set_facts
from opfuse.core.patterns import views
from opfuse.core.rules import Declined, Replacement, without
from opfuse.custom_ops.attention import ATTENTION
from opfuse.custom_ops.attention.body import transposed
from opfuse.custom_ops.attention.settings import STANDARD, Settings, permuted
from opfuse.passes.support.attention import layouts
from opfuse.passes.support.attention.frames import Frame, UnprovenError, padded
from opfuse.passes.support.attention.layouts import Measuring, Place
from opfuse.passes.support.attention.paths import Step
from opfuse.passes.support.attention.scores import Scores, Term, constant_factor
from opfuse.passes.support.attention.site import Site
from opfuse.passes.support.reshaper import Reshaper, nonzero_before

# Scales that are folded into one stay well inside float32.
_LARGEST_SCALE = 1e30
# From so many queries on, a Transpose of the keys is small beside the products.
_MANY_QUERIES = 64


def build(b: Builder, site: Site) -> Replacement | Declined:
    nonzero, graph = nonzero_before(site.result.value), site.result.value.graph
    assert graph is not None
    for frame in layouts.frames(site, Frame.of(site.scores.shapes, nonzero)):
        with contextlib.suppress(UnprovenError):
            return _build_in(frame, b, site, functools.partial(Reshaper, b, nonzero, graph))
    return Declined(
        "the scores are not proven to keep their batch, heads, queries and keys",
        "fix the input sizes with --dim",
    )


@dataclass(frozen=True)
class _Inputs:
    """Makes the operator's inputs."""

    b: Builder
    frame: Frame
    ruler: Reshaper

    def operand(self, place: Place) -> ir.Value:
        return transposed(self.b, self.ruler.reshape(place.value, place.shape), place.order, place.layout)

    def query(self, place: Place, scalings: Sequence[Step], factors: Sequence[Term]) -> ir.Value:
        """With every scale that is only known at run time."""
        b, query = self.b, self.operand(place)
        for step in (each for each in scalings if constant_factor(each) is None):
            query = self._scaled(query, self.ruler.reshape(step.other, ()), step.node.op_type == "Div")
        for term in factors:
            factor = self._fitted(term)
            factor = b.unsqueeze(factor, range(4 - len(known_shape(factor))))
            query = self._scaled(query, transposed(b, factor, STANDARD, place.layout), term.times < 0)
        return query

    def bias(self, term: Term | None, dtype: ir.DataType | None) -> ir.Value | None:
        """In the query's `dtype`, if it was only widened from that."""
        if term is None:
            return None
        narrow = views.origin(term.value, views.widened)
        bias = self._fitted(replace(term, value=narrow) if dtype_of(narrow) == dtype else term)
        return bias if term.times == 1 else self.b.Mul(self.b.cast(bias, FLOAT32), float(term.times))

    def mask(self, term: Term | None) -> ir.Value | None:
        if term is None:
            return None
        if term.times > 0:
            return self._fitted(term)
        if negation := graphs.producer(views.origin(term.value, views.copied), "Not"):
            return self._fitted(replace(term, value=graphs.operand(negation, 0)))
        return self.b.Not(self._fitted(term))

    def _scaled(self, query: ir.Value, factor: ir.Value, divides: bool) -> ir.Value:
        operands = self.b.cast(query, FLOAT32), self.b.cast(factor, FLOAT32)
        return self.b.Div(*operands) if divides else self.b.Mul(*operands)

    def _fitted(self, term: Term) -> ir.Value:
        value, shape = term.value, known_shape(term.value)
        expanded, sizes = self.frame.fit(shape, term.stage)
        if sizes == padded(shape):
            return value
        is_expanded = expanded != padded(shape, len(expanded))
        if not self.ruler.can_reshape(expanded, sizes) or (is_expanded and not self.ruler.knows(expanded)):
            raise UnprovenError
        if is_expanded:
            value = self.b.Expand(value, self.ruler.sizes(expanded))
            set_facts(value, Facts(dtype_of(value), expanded))
        return self.ruler.reshape(value, sizes)


def _settings(scores: Scores, query: Place, key: Place, value: Place) -> Settings:
    factors = [constant_factor(step) or 1.0 for step in (*query.scalings, *key.scalings)]
    heads_per_key = key.repeats("N")
    assert isinstance(heads_per_key, int)
    return Settings(
        scale=scores.scale * math.prod(factors),
        softcap=scores.softcap,
        mask_value=scores.mask_value,
        causal=scores.causal,
        nan_to_zero=scores.nan_to_zero,
        heads_per_key=heads_per_key,
        query_layout=query.layout,
        key_layout=key.layout,
        value_layout=value.layout,
    )


def _transposes_a_cache(frame: Frame, key: Place, value: Place) -> bool:
    """Whether a new Transpose of the key or the value could cost as much as the products do."""
    queries, keys = frame.filled.shape(frame.shape[2:])
    if queries == keys or (isinstance(queries, int) and queries >= _MANY_QUERIES):
        return False
    return any(place.order != place.layout and not place.saved for place in (key, value))


def _build_in(frame: Frame, b: Builder, site: Site, measuring: Measuring) -> Replacement | Declined:
    scores = site.scores.with_causal_mask(frame)
    if frame.last_stage and not (frame.keeps_rows(site.at_softmax) and frame.keeps_matrices(site.at_end)):
        raise UnprovenError
    places = query, key, value = layouts.of_operands(site, frame, measuring)
    if not b.for_chip and _transposes_a_cache(frame, key, value):
        return Declined(
            "the key or the value would need a Transpose, which is slower where there are few queries",
            "store them with the head size last, or fix the input sizes with --dim",
        )
    settings = _settings(scores, *places)
    if not all(
        1 / _LARGEST_SCALE < abs(each) < _LARGEST_SCALE for each in (settings.scale, scores.softcap or 1)
    ):
        return Declined("the scale or the cap is too far from 1 to be applied in one step")

    ruler = measuring([query.value, key.value, value.value, *(each.value for each in scores.terms)])
    make = _Inputs(b, frame, ruler)
    q = make.query(query, [*query.scalings, *key.scalings], scores.factors)
    biases = [make.bias(each, dtype_of(q)) for each in (scores.bias, scores.second_bias)]
    floats = [q, make.operand(key), make.operand(value), *biases]
    dtypes = {dtype_of(each) for each in floats if each}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
    inputs = [b.cast(each, dtype) if each else None for each in floats]
    inputs.insert(4, make.mask(scores.mask))

    sizes = padded(site.result.shape)
    if frame.last_stage or frame.own_stage is None or len(sizes) > 4:
        sizes = known_shape(b.fused(ATTENTION, *inputs, **settings._asdict())[0])
    result = layouts.of_result(site, frame, sizes, ruler)
    [y] = b.fused(ATTENTION, *inputs, **settings._replace(output_layout=result.layout)._asdict())
    set_facts(y, Facts(dtype, permuted(sizes, STANDARD, result.layout)))
    y = b.cast(transposed(b, y, result.layout, result.order), dtype_of(result.value))

    replacement = {result.value: ruler.reshape(y, known_shape(result.value))}
    replacement |= ruler.for_shape_readers([*site.large, *result.passed])
    for place in places:
        # Each from its own source, since the other operands may depend on these sizes.
        local = [each for each in place.passed if each.graph is result.value.graph]
        replacement |= measuring([place.value]).for_shape_readers(local)
    reason = "the scores or the probabilities are also {}, so they would have to stay"
    # A mask may be made from the scores' shape, so it is measured only where the operands do not suffice.
    answer = without(site.large, reason, replacement, measuring(place.value for place in places))
    if not isinstance(answer, Declined):
        b.keep_only(answer.values())
    return answer
