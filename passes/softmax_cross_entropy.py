"""The SoftmaxCrossEntropyLoss node, which is what PyTorch exports for `F.cross_entropy`."""

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.patterns import Match, Rows, Var, op
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.passes.support.labelled_loss import decline_unless_labelled, labelled_loss, row_losses
from opfuse.passes.support.shaping import as_matrix


@rule("softmax-cross-entropy", op.SoftmaxCrossEntropyLoss(Var("scores"), Var("labels")))
def fuse_loss_node(match: Match, b: Builder) -> Replacement | Declined:
    """SoftmaxCrossEntropyLoss becomes OnlineMaxSum and the fused loss."""
    loss, *log_probabilities = match.root.outputs
    if any(map(graphs.is_used, log_probabilities)):
        return Declined("the log-probabilities are needed in full anyway", "drop the log_prob output")
    if declined := decline_unless_labelled(match.root):
        return declined
    logits = as_matrix(b, Rows(match["scores"], axis=1))
    return {loss: labelled_loss(b, match.root, lambda labels: row_losses(b, logits, labels))}
