"""Mutable globals, recursion, and functions without __aicore__."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx

from opfuse.ascend.twin.faults import Fault
from opfuse.ascend.twin.language.tokens import Token, closing_of

_CONSTANT = {"const", "constexpr"}
_CLASSES = {"class", "struct", "union"}
_NOT_VARIABLES = {"using", "typedef", "static_assert", "namespace", "enum", "template", "friend", *_CLASSES}


@dataclass(frozen=True)
class Function:
    name: Token
    head: Sequence[str]
    body: Sequence[Token]


def _without_prefixes(head: Sequence[Token]) -> Sequence[Token]:
    """A declaration without its access label, template parameters and attributes."""
    words = [each.text for each in head]
    if words[:1] in (["public"], ["private"], ["protected"]):
        return _without_prefixes(head[2:])
    for index, pair in enumerate(itertools.pairwise(words)):
        if pair in (("template", "<"), ("__attribute__", "("), ("alignas", "(")):
            return _without_prefixes([*head[:index], *head[closing_of(words, index + 1) + 1 :]])
    return head


def _parameters_at(words: Sequence[str]) -> int | None:
    """Where a function's parameters open, if this declares one."""
    if "(" not in words or ("=" in words[: words.index("(")] and "operator" not in words):
        return None
    return words.index("(") or None


def _declarations(tokens: Sequence[Token], is_class: bool = False) -> Iterator[Function | Fault]:
    """The functions of a namespace or class, and its mutable globals."""
    words = [each.text for each in tokens]
    start = index = 0
    while index < len(words):
        if words[index] not in ("{", ";"):
            index += 1
            continue
        head = _without_prefixes(tokens[start:index])
        names = [each.text for each in head]
        parameters = _parameters_at(names)
        end = closing_of(words, index) if words[index] == "{" else index
        body = tokens[index + 1 : end]
        if words[index] == ";":
            is_variable = len(names) > 1 and parameters is None and not {*names} & _NOT_VARIABLES
            if is_variable and not {*names} & _CONSTANT and (not is_class or "static" in names):
                yield head[0].fault("scalars", "the chip has no mutable globals")
        elif parameters is not None and ":" in names[parameters:] and names[-1] not in (")", "}"):
            index = end + 1  # a member's initialiser
            continue
        elif parameters is not None:
            yield Function(head[parameters - 1], names, body)
        elif "namespace" in names or names == ["extern", '"C"']:
            yield from _declarations(body)
        elif names and names[0] in _CLASSES:
            yield from _declarations(body, is_class=True)
        else:
            index = end + 1  # a variable's initialiser, or an enum
            continue
        start = index = end + 1


def _commas(words: Sequence[str]) -> int:
    """Between the first pair of parentheses, outside any other brackets."""
    count, index = 0, words.index("(") + 1
    while index < len(words) and words[index] != ")":
        count += words[index] == ","
        index = 1 + (closing_of(words, index) if words[index] in ("(", "{") else index)
    return count


def _function_faults(functions: Sequence[Function]) -> Iterator[Fault]:
    # Overloads cannot be told apart in the text, so a name with several definitions is left out.
    counts = Counter(each.name.text for each in functions)
    single = {each.name.text: each for each in functions if counts[each.name.text] == 1}
    calls: nx.DiGraph[str] = nx.DiGraph()
    for function in functions:
        name = function.name
        if not {"__aicore__", "constexpr"} & {*function.head}:
            yield name.fault("c++", f"the function {name.text} lacks __aicore__")
        words = ["", "", *(each.text for each in function.body), ""]
        for index, token in enumerate(function.body, 2):
            if token.text == "static" and not {words[index - 1], words[index + 1]} & _CONSTANT:
                yield token.fault("scalars", "the chip has no mutable globals, and a static variable is one")
            is_ours = words[index - 1] not in (".", "->", "::") or words[index - 2] == "this"
            is_call = name.text in single and token.text in single and words[index + 1] == "(" and is_ours
            # With more arguments, it is a call of Huawei's that has the same name.
            if is_call and _commas(words[index:]) <= _commas(single[token.text].head):
                calls.add_edge(name.text, token.text)
    for cycle in nx.simple_cycles(calls):
        if not all("constexpr" in single[each].head for each in cycle):
            yield single[min(cycle)].name.fault(
                "c++", f"the chip has no recursion, as in {', '.join(sorted(cycle))}"
            )


def declaration_faults(tokens: Sequence[Token]) -> list[Fault]:
    declared = list(_declarations(tokens))
    functions = [each for each in declared if isinstance(each, Function)]
    return [*(each for each in declared if isinstance(each, Fault)), *_function_faults(functions)]
