"""Whose meaning a name has. A plugin may have used a name before opfuse did, and then keeps it.

A session reads this without importing onnx.
"""

from collections.abc import Collection

# No plugin could ever take these. The list never grows: a later name may be some plugin's already.
RESERVED = frozenset(
    (
        *("Scale", "OnlineMaxSum", "FusedCrossEntropyLossWithMaxSum"),
        *("FusedLinearOnlineMaxSum", "FusedLinearCrossEntropyLossGrad"),
    )
)
# The functions of opfuse's other operators declare this attribute, whose name no plugin's can have.
MARK = "opfuse.built_in"


def is_built_in(function_name: str, attributes: Collection[str]) -> bool:
    """Whether a stored function is that of one of opfuse's operators, and not of a plugin's."""
    return function_name in RESERVED or MARK in attributes
