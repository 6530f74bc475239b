"""Rules, and the driver that applies them."""

from opfuse.core.rules.definition import (
    RULES,
    WITHOUT_THAT_READER,
    Declined,
    Replacement,
    Rule,
    decline_unless_float,
    other_reader,
    register_rule,
    rule,
    surviving_reader,
)

__all__ = [
    "RULES",
    "WITHOUT_THAT_READER",
    "Declined",
    "Replacement",
    "Rule",
    "decline_unless_float",
    "other_reader",
    "register_rule",
    "rule",
    "surviving_reader",
]
