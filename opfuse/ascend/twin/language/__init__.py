"""The parts of C++ that the host's compiler takes and the chip's does not, found in a kernel's text."""

import re
from collections.abc import Iterator, Sequence

from opfuse.ascend.twin.faults import Fault
from opfuse.ascend.twin.language.declarations import declaration_faults
from opfuse.ascend.twin.language.scalars import scalar_faults
from opfuse.ascend.twin.language.tokens import Token, closing_of, tokens_of

_INCLUDE = re.compile(r"#\s*include\s*<(.*)>")
_PLAIN_HEADERS = {"cstdint", "stdint.h", "cstddef", "stddef.h", "kernel_operator.h"}
_FORBIDDEN = {
    "virtual": "virtual functions",
    "std": "the standard library",
    **dict.fromkeys(("new", "delete", "malloc", "calloc", "realloc", "free"), "dynamic memory"),
    **dict.fromkeys(("typeid", "dynamic_cast"), "run-time type information"),
    **dict.fromkeys(("throw", "try"), "exceptions"),
    **dict.fromkeys(("printf", "fprintf", "puts", "scanf", "fopen"), "input or output"),
}


def check(preprocessed: str) -> list[Fault]:
    """Takes the output of `c++ -E -dI`."""
    everything = list(tokens_of(preprocessed))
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
    return [*faults, *declaration_faults(tokens), *scalar_faults(tokens), *_tiling_key_faults(tokens)]


def _tiling_key_faults(tokens: Sequence[Token]) -> Iterator[Fault]:
    """CANN's build finds the keys in the text, and compiles the kernel once for each."""
    words = [*(each.text for each in tokens), *[""] * 6]
    for index, token in enumerate(tokens):
        if token.text != "TILING_KEY_IS":
            continue
        if not words[index + 2][:1].isdigit() or words[index + 3] != ")":
            yield token.fault("c++", "TILING_KEY_IS takes a literal")
        elif words[index + 4 : index + 6] == [")", "{"]:
            end = closing_of(words, index + 5)
            if words[end + 1] == "else" and words[end + 2] != "if":
                yield tokens[end + 1].fault("c++", "a bare else cannot follow TILING_KEY_IS")
