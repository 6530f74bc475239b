"""The reductions that share full-size values, so that those go only if all of them are replaced."""

from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.patterns import views
from opfuse.core.rules.readers import surviving_reader
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.passes.support.covers import covers_of
from opfuse.passes.support.formulas import Formula
from opfuse.passes.support.heads import decline_unless_linear, downstream, head_of
from opfuse.passes.support.likelihoods import ANOTHER, with_broadcasts
from opfuse.passes.support.picks import pick_of
from opfuse.passes.support.statistics import Request, is_statistics
from opfuse.passes.support.summaries import Kind, Summary, summary_of

_ON_THE_WAY = (
    "LogSoftmax",
    "Softmax",
    "Exp",
    "Log",
    "Neg",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Clip",
    "Max",
    "Slice",
    "Gather",
)
_SEARCH_LIMIT = 128
# With fewer classes, logits are too small for an argmax alone to be worth a head's exponentials.
FEWEST_CLASSES = 4096


@dataclass
class Family:
    summaries: dict[ir.Node, Summary]
    losses: dict[ir.Node, Formula] = field(default_factory=dict)

    @property
    def formulas(self) -> list[Formula]:
        return [*(each.formula for each in self.summaries.values()), *self.losses.values()]

    @property
    def wide(self) -> list[ir.Value]:
        return with_broadcasts([value for each in self.formulas for value in each.wide])


def _gathered(root: ir.Node, summary: Summary) -> Family:
    family, reached = Family({root: summary}), list(dict.fromkeys(summary.formula.wide))
    wide, seen = set(reached), {root}
    for value in reached:
        for node in value.consumers():
            if node in seen or node.graph is not root.graph or not node.outputs or len(seen) > _SEARCH_LIMIT:
                continue
            seen.add(node)
            loss = next(ANOTHER.matches(node.outputs[0]), None)
            other = None if loss else summary_of(node)
            formula: Formula | None = loss.found["formula"] if loss else other.formula if other else None
            if formula is None:
                if graphs.is_op(node, *_ON_THE_WAY) or views.moved(node.outputs[0]):
                    reached.append(node.outputs[0])
            elif not wide.isdisjoint(formula.wide):
                if other:
                    family.summaries[node] = other
                else:
                    family.losses[node] = formula
                reached += [each for each in formula.wide if each not in wide]
                wide.update(formula.wide)
    return family


def _is_shared(node: ir.Node) -> bool:
    """Whether a reader of logits can be answered by a fused head."""
    if is_statistics(node) or graphs.is_op(node, "ReduceLogSumExp"):
        return True
    pick = pick_of(node)
    return pick.is_plain if pick else summary_of(node) is not None


def _frees_a_head(root: ir.Node, family: Family) -> bool:
    summary = family.summaries[root]
    head = head_of(summary.formula.unsliced or summary.formula.source)
    if head is None or decline_unless_linear(head, root) or not isinstance(summary.rows.classes, int):
        return False
    steps = head.found["steps"]
    made = (steps[0].rows("before") if steps else head.rows("logits")).origin()
    if (
        made.from_end != -1
        or made.classes != summary.rows.classes
        or any("obstacle" in each for each in steps)
    ):
        return False
    logits = downstream(head["product"])
    readers = {node for value in logits for node in value.consumers()}
    if summary.rows.classes < FEWEST_CLASSES and not any(map(is_statistics, readers)):
        return False
    going = [*filter(_is_shared, readers), *family.summaries]
    return not surviving_reader(
        logits, {value for node in going for value in node.outputs}, ignore_shapes=True
    )


def family_of(root: ir.Node) -> Family | None:
    """None if the root gains nothing from RowStatistics, as an ArgMax of a few logits does not."""
    summary = summary_of(root)
    if summary is None or summary.kind is Kind.TOTAL:
        return None
    family, formula = _gathered(root, summary), summary.formula
    if summary.kind is Kind.EXPECTATION or (summary.kind is Kind.SUM and formula.terms.log_sum):
        return family
    if root.op_type == "ReduceMax" and not formula.wide:
        return None  # shared-statistics takes it
    replaced = {value for node in (*family.summaries, *family.losses) for value in node.outputs}
    if formula.wide and surviving_reader(family.wide, replaced, ignore_shapes=True):
        return None
    beside = [Request.of(each.node) for each in covers_of(formula.source)]
    if summary.kind is Kind.SUM and not beside and not family.losses:
        return None  # any other mean, such as a normalisation's
    rides_along = any(not each.is_plain and each.cap == Cap() for each in beside)
    return family if family.losses or rides_along or _frees_a_head(root, family) else None
