"""Rules, and the driver that applies them."""

from opfuse.core.rules.definition import (
    RULES,
    Declined,
    Replacement,
    Rule,
    decline_unless_float,
    in_order,
    register_rule,
    rule,
)
from opfuse.core.rules.readers import WITHOUT_THAT_READER, other_reader, surviving_reader, without

__all__ = [
    "RULES",
    "WITHOUT_THAT_READER",
    "Declined",
    "Replacement",
    "Rule",
    "decline_unless_float",
    "in_order",
    "other_reader",
    "register_rule",
    "rule",
    "surviving_reader",
    "without",
]
