"""Whether ATC's ONNX parser takes each node of a model, going by Huawei's published source."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from opfuse.ascend.quirks import quirks_of
from opfuse.ascend.registrations import OPSETS
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS, Facts, set_facts
from opfuse.core.inference import infer

CONFIRMED, REFUSED, NOT_FOUND = "confirmed", "refused", "not found"


@dataclass(frozen=True)
class Verdict:
    node: str
    op_type: str
    verdict: str
    # The same text for all nodes with the same cause.
    reason: str
    cure: str


def _infer_without_files(model: ir.Model) -> None:
    """Inference would read the small external tensors, and a ModelProto does not say where their files are."""
    weights: dict[ir.Value, ir.TensorProtocol] = {}
    constants: dict[ir.Node, ir.Attr] = {}
    for graph in graphs.graphs_within(model.graph):
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                set_facts(value, Facts(tensor.dtype, tuple(tensor.shape.numpy()), constant=True))
                weights[value], value.const_value = tensor, None
        for node in graph:
            if graphs.is_op(node, "Constant"):
                tensor = node.attributes.get_tensor("value")
                if isinstance(tensor, ir.ExternalTensor) and tensor.size <= MAX_TRACKED_ELEMENTS:
                    constants[node] = node.attributes.pop("value")
    infer(model)
    for value, tensor in weights.items():
        value.const_value = tensor
    for node, attribute in constants.items():
        node.attributes.add(attribute)


def _decide(node: ir.Node, model: ir.Model) -> tuple[str, str, str]:
    opset, registered = model.opset_imports.get(node.domain), OPSETS.get((node.domain, node.op_type))
    if node.op_identifier() in model.functions:
        return REFUSED, "the parser reads no local function", "inline the function"
    if opset is None:
        return REFUSED, "the model imports no opset for the node's domain", "add the import"
    if registered is None and not graphs.is_op(node, "Constant"):
        cure = (
            "see whether your toolkit has one with `atc --mode=3`; if not, replace the node or add a plugin"
        )
        return NOT_FOUND, "no parser plugin is published for this operator", cure
    if registered is not None and opset not in registered:
        nearest = min(registered, key=lambda each: (abs(each - min(opset, 17)), each))
        return REFUSED, f"the plugin is not registered for opset {opset}", f"export with opset {nearest}"
    for quirk in quirks_of(node):
        return REFUSED, quirk.reason, quirk.cure
    return CONFIRMED, "the parser reads this operator at this opset", ""


def judge(proto: onnx.ModelProto) -> list[Verdict]:
    """A verdict for every node, those of subgraphs too. A confirmed node parses, but may still lack a kernel.

    An operator with no published plugin is not found, since a toolkit holds more than is published. A published
    plugin lists its opsets and the parser tries no other, so any other opset is refused.
    """
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports["ai.onnx"])
    nodes = list(graphs.all_nodes(model.graph))
    graphs.sort(model.graph)
    _infer_without_files(model)
    return [Verdict(graphs.label(node), node.op_type, *_decide(node, model)) for node in nodes]
