"""The parts of C++ that the host's compiler takes and the chip's does not, found in a kernel's text."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx

from opfuse.ascend.twin.faults import Fault

DOUBLE = "this computes in double at run time; give literals the suffix f"
UNSIGNED = "the chip cannot convert between float and an unsigned variable; go through int32_t"

_TOKEN = re.compile(
    r""""(?:\\.|[^"\\])*"|\.?\d(?:[eEpP][-+]|[\w.'])*|'(?:\\.|[^'\\])*'|\w+|::|->|&&|\|\||[-+*/<>=!]=|\S"""
)
_LINE_MARKER = re.compile(r'# (\d+) "(.*)"([ \d]*)')
_INCLUDE = re.compile(r"#\s*include\s*<(.*)>")
_PLAIN_HEADERS = {"cstdint", "stdint.h", "cstddef", "stddef.h", "kernel_operator.h"}
_DOUBLE_LITERAL = re.compile(r"(\d*\.\d*([eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?<!^\.)")
_ARITHMETIC = {"+", "-", "*", "/", "+=", "-=", "*=", "/=", "<", ">", "<=", ">=", "==", "!="}
_UNSIGNED_TYPES = {"unsigned", "size_t", "uint8_t", "uint16_t", "uint32_t", "uint64_t"}
_OTHER_TYPES = {"int", "long", "short", "bool", "auto", "half", "int8_t", "int16_t", "int32_t", "int64_t"}
_CONSTANT = {"const", "constexpr"}
_CLASSES = {"class", "struct", "union"}
_NOT_VARIABLES = {"using", "typedef", "static_assert", "namespace", "enum", "template", "friend", *_CLASSES}
_FORBIDDEN = {
    "virtual": "virtual functions",
    "std": "the standard library",
    **dict.fromkeys(("new", "delete", "malloc", "calloc", "realloc", "free"), "dynamic memory"),
    **dict.fromkeys(("typeid", "dynamic_cast"), "run-time type information"),
    **dict.fromkeys(("throw", "try"), "exceptions"),
    **dict.fromkeys(("printf", "fprintf", "puts", "scanf", "fopen"), "input or output"),
}


@dataclass(frozen=True)
class Token:
    text: str
    file: str
    line: int

    def fault(self, rule: str, message: str) -> Fault:
        return Fault(rule, message, self.file, self.line)


@dataclass(frozen=True)
class Function:
    name: Token
    owner: str
    head: Sequence[str]
    body: Sequence[Token]


def _tokens(preprocessed: str) -> Iterator[Token]:
    """Those of the kernel's own files. A whole #include is one token."""
    file, line, is_own = "", 0, False
    for text in preprocessed.split("\n"):
        if marker := _LINE_MARKER.fullmatch(text):
            line, file = int(marker[1]), posixpath.normpath(marker[2])
            is_own = "3" not in marker[3] and not file.startswith("<")
            continue
        if is_own:
            yield from (
                Token(each, file, line) for each in ([text] if text[:1] == "#" else _TOKEN.findall(text))
            )
        line += 1


def _closing(words: Sequence[str], start: int) -> int:
    """Where the bracket at `start` closes."""
    opening, depth = words[start], 0
    closing = {"(": ")", "{": "}", "<": ">"}[opening]
    for index in range(start, len(words)):
        depth += (words[index] == opening) - (words[index] == closing)
        if not depth:
            return index
    return len(words) - 1


def _without_prefixes(head: Sequence[Token]) -> Sequence[Token]:
    """A declaration without its access label, template parameters and attributes."""
    words = [each.text for each in head]
    if words[:1] in (["public"], ["private"], ["protected"]):
        return _without_prefixes(head[2:])
    for index, pair in enumerate(itertools.pairwise(words)):
        if pair in (("template", "<"), ("__attribute__", "("), ("alignas", "(")):
            return _without_prefixes([*head[:index], *head[_closing(words, index + 1) + 1 :]])
    return head


def _parameters_at(words: Sequence[str]) -> int | None:
    """Where a function's parameters open, if this declares one."""
    if "(" not in words or ("=" in words[: words.index("(")] and "operator" not in words):
        return None
    return words.index("(") or None


def _declarations(tokens: Sequence[Token], owner: str = "") -> Iterator[Function | Fault]:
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
        end = _closing(words, index) if words[index] == "{" else index
        body = tokens[index + 1 : end]
        if words[index] == ";":
            is_variable = len(names) > 1 and parameters is None and not {*names} & _NOT_VARIABLES
            if is_variable and not {*names} & _CONSTANT and (not owner or "static" in names):
                yield head[0].fault("scalars", "the chip has no mutable globals")
        elif parameters is not None and ":" in names[parameters:] and names[-1] not in (")", "}"):
            index = end + 1  # a member's initialiser
            continue
        elif parameters is not None:
            yield Function(head[parameters - 1], owner, names, body)
        elif "namespace" in names or names == ["extern", '"C"']:
            yield from _declarations(body)
        elif names and names[0] in _CLASSES:
            yield from _declarations(body, " ".join(names[:2]))
        else:
            index = end + 1  # a variable's initialiser, or an enum
            continue
        start = index = end + 1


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
            if name.text in single and token.text in single and words[index + 1] == "(" and is_ours:
                calls.add_edge(name.text, token.text)
    for cycle in nx.simple_cycles(calls):
        if not all("constexpr" in single[each].head for each in cycle):
            yield single[min(cycle)].name.fault(
                "c++", f"the chip has no recursion, as in {', '.join(sorted(cycle))}"
            )


def check(preprocessed: str) -> list[Fault]:
    """Takes the output of `c++ -E -dI`."""
    everything = list(_tokens(preprocessed))
    tokens = [each for each in everything if not each.text.startswith("#")]
    faults = [
        each.fault("c++", f"the chip has no standard library, and so no <{found[1]}>")
        for each in everything
        if (found := _INCLUDE.match(each.text)) and found[1] not in _PLAIN_HEADERS
    ]
    words = ["", *(each.text for each in tokens), ""]
    for token, before, after in zip(tokens, words, words[2:], strict=False):
        is_keyword = token.text in ("virtual", "std", "new", "dynamic_cast", "throw", "try")
        is_used = is_keyword or (before != "=" if token.text == "delete" else after == "(")
        if token.text in _FORBIDDEN and is_used:
            faults.append(
                token.fault("c++", f"the chip does not have {_FORBIDDEN[token.text]} ({token.text})")
            )
    declared = list(_declarations(tokens))
    functions = [each for each in declared if isinstance(each, Function)]
    faults += [each for each in declared if isinstance(each, Fault)]
    return [*faults, *_function_faults(functions), *_scalar_faults(tokens), *_tiling_key_faults(tokens)]


def _tiling_key_faults(tokens: Sequence[Token]) -> Iterator[Fault]:
    """CANN's build finds the keys in the text, and compiles the kernel once for each."""
    words = [*(each.text for each in tokens), *[""] * 6]
    for index, token in enumerate(tokens):
        if token.text != "TILING_KEY_IS":
            continue
        if not words[index + 2][:1].isdigit() or words[index + 3] != ")":
            yield token.fault("c++", "TILING_KEY_IS takes a literal")
        elif words[index + 4 : index + 6] == [")", "{"]:
            end = _closing(words, index + 5)
            if words[end + 1] == "else" and words[end + 2] != "if":
                yield tokens[end + 1].fault("c++", "a bare else cannot follow TILING_KEY_IS")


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
        return words[opening + 1 : _closing(words, opening)] if words[opening] == "(" else []
    if (before, after) != ("(", ")") or words[index - 2] == "sizeof":
        return []
    end = index + 2
    if words[end] == "(":
        return words[end + 1 : _closing(words, end)]
    while words[end + 1] in (".", "->"):
        end += 2
    return [] if words[end + 1] == "(" else words[end : end + 1]


def _scalar_faults(tokens: Sequence[Token]) -> Iterator[Fault]:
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
