"""The rank of a result whose sizes depend on values that are only known at run time."""

from opfuse.core.graph import dims
from opfuse.core.inference.call import Call, NotKnownError

_KEEP_THE_RANK = {
    *("Pad", "Slice", "Split", "Tile", "Resize", "Upsample", "CenterCropPad", "MaxUnpool", "TopK"),
    *("GatherElements", "Attention"),
}


def _axis_count(call: Call) -> int:
    count = dims.static_size(call.shape(1))
    if count is None:
        raise NotKnownError
    return count


def of_first_output(call: Call) -> int:
    """Raises one of GIVE_UP if even the rank may differ between runs."""
    if call.op_type == "Concat":
        return max(each.rank for each in call.inputs if each is not None and each.rank is not None)
    rank, is_reduction = len(call.shape()), call.op_type.startswith("Reduce")
    if call.op_type in _KEEP_THE_RANK or (is_reduction and call.attribute("keepdims", 1)):
        return rank
    if call.op_type == "Unsqueeze":
        return rank + _axis_count(call)
    if is_reduction and _axis_count(call) == 0:
        return rank if call.attribute("noop_with_empty_axes", 0) else 0
    # Of several axes, two may be the same one.
    if (is_reduction or call.op_type == "Squeeze") and _axis_count(call) == 1 and rank:
        return rank - 1
    raise NotKnownError
