"""Doubles, and casts between float and unsigned variables, as far as the text shows them."""

import itertools
import re
from collections.abc import Iterator, Sequence

from opfuse.ascend.twin.faults import Fault
from opfuse.ascend.twin.language.tokens import Token, closing_of

DOUBLE = "this computes in double at run time; give literals the suffix f"
UNSIGNED = "the chip cannot convert between float and an unsigned variable; go through int32_t"

_DOUBLE_LITERAL = re.compile(r"(\d*\.\d*([eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?<!^\.)")
_ARITHMETIC = {"+", "-", "*", "/", "+=", "-=", "*=", "/=", "<", ">", "<=", ">=", "==", "!="}
_UNSIGNED_TYPES = {"unsigned", "size_t", "uint8_t", "uint16_t", "uint32_t", "uint64_t"}
_OTHER_TYPES = {"int", "long", "short", "bool", "auto", "half", "int8_t", "int16_t", "int32_t", "int64_t"}


def _scalar_kinds(words: Sequence[str]) -> dict[str, str]:
    """Whether each variable is "float" or "unsigned". One that is declared in several ways is left out."""
    kinds: dict[str, set[str]] = {}
    for index, (kind, name) in enumerate(itertools.pairwise(words)):
        if name.isidentifier() and (kind == "float" or kind in _UNSIGNED_TYPES or kind in _OTHER_TYPES):
            is_constant = "constexpr" in words[max(0, index - 2) : index]
            kind = "unsigned" if kind in _UNSIGNED_TYPES else kind
            kinds.setdefault(name, set()).add("constant" if is_constant else kind)
    return {name: next(iter(each)) for name, each in kinds.items() if each in ({"float"}, {"unsigned"})}


def _cast_operand(words: Sequence[str], index: int) -> Sequence[str]:
    """What is cast to the type at `index`, in any of the three notations."""
    before, after = words[index - 1], words[index + 1]
    if after == "(" or (words[index - 2], before, after) == ("static_cast", "<", ">"):
        opening = index + 1 + (after == ">")
        return words[opening + 1 : closing_of(words, opening)] if words[opening] == "(" else []
    if (before, after) != ("(", ")") or words[index - 2] == "sizeof":
        return []
    end = index + 2
    if words[end] == "(":
        return words[end + 1 : closing_of(words, end)]
    while words[end + 1] in (".", "->"):
        end += 2
    return [] if words[end + 1] == "(" else words[end : end + 1]


def scalar_faults(tokens: Sequence[Token]) -> Iterator[Fault]:
    words = [*(each.text for each in tokens), *[""] * 4]
    kinds = _scalar_kinds(words)
    is_constant = False
    for index, token in enumerate(tokens):
        word = token.text
        is_constant = word in ("constexpr", "static_assert") or (is_constant and word not in (";", "{"))
        if is_constant:
            continue
        if word == "double":
            yield token.fault("scalars", DOUBLE)
        if _DOUBLE_LITERAL.fullmatch(word):
            sides = (words[index - 1], words[index - 2]), (words[index + 1], words[index + 2])
            if any(
                sign in _ARITHMETIC and other.isidentifier() and other != "return" for sign, other in sides
            ):
                yield token.fault("scalars", DOUBLE)
        if word == "float" or word in _UNSIGNED_TYPES:
            operand = _cast_operand(words, index)
            # A call, a cast, an index or a comparison inside may change the type.
            if all(each.isidentifier() or each[0] in "0123456789.+-*/%" for each in operand):
                found = {kinds.get(each) for each in operand}
                source = "float" if "float" in found else "unsigned" if "unsigned" in found else None
                if source == ("unsigned" if word == "float" else "float"):
                    yield token.fault("scalars", UNSIGNED)
