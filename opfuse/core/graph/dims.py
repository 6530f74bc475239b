"""Symbolic dimensions: integer polynomials over sizes that are only known at run time.

`a == b` means that two dimensions are equal in every run. `a != b` means only that this is not proven.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeAlias

_MAX_TERMS = 16
_MAX_DEGREE = 16
# Symbols in a dimension, counting those inside other symbols.
_MAX_SYMBOLS = 512
INT64_MAX = 2**63 - 1
# Whether a model's own arithmetic overflows is judged for sizes up to this.
_LARGEST_SIZE = 2**30 - 1
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, _Symbol] = weakref.WeakValueDictionary()


class _Symbol:
    """A named size, an unknown, or a function of other dimensions that is no polynomial."""

    def __init__(
        self, kind: str, nonnegative: bool, name: str | None = None, operands: Collection[Dim] = ()
    ) -> None:
        self.kind = kind
        self.nonnegative = nonnegative
        self.name = name
        # What `--dim` calls it.
        self.handle = name
        self.operands = operands
        self.serial = next(_serials)
        inner = [symbol for operand in operands for symbol in _symbols(operand)]
        self.count: int = 1 + sum(symbol.count for symbol in inner)
        self.disputed: bool = kind in ("disputed", "or") or any(symbol.disputed for symbol in inner)
        self.largest: int = max(map(_largest, operands), default=_LARGEST_SIZE if nonnegative else INT64_MAX)


_Terms: TypeAlias = dict[tuple[_Symbol, ...], int]


class Expr:
    """A dimension that is not a plain integer."""

    __slots__ = ("_hash", "_text", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._text = ""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for factors, weight in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + weight
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int) and other:
            return self._scaled(other)
        terms: _Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            factors = tuple(sorted(left + right, key=lambda symbol: symbol.serial))
            terms[factors] = terms.get(factors, 0) + a * b
        return _from_terms(terms)

    def _scaled(self, factor: int) -> Dim:
        if factor == 1:
            return self
        terms = {factors: weight * factor for factors, weight in self.terms.items()}
        return Expr(terms) if max(map(abs, terms.values())) <= INT64_MAX else unknown_integer()

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        self._text = self._text or self._spelled()
        return self._text

    def _spelled(self) -> str:
        if is_unknown(self):
            return "?"
        if name := name_of(self):
            return name
        parts = []
        for factors, weight in self.terms.items():
            # PyTorch names a dimension by its formula, such as `seq - 1`.
            names = [name if name.isidentifier() else f"({name})" for name in (str(s.name) for s in factors)]
            parts.append("*".join([str(weight)] * (weight != 1 or not names) + sorted(names)))
        first, *others = sorted(parts, key=lambda part: (not part.startswith("-"), part), reverse=True)
        return first + "".join(part if part.startswith("-") else f"+{part}" for part in others)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def _symbols(dim: Dim) -> list[_Symbol]:
    return [symbol for factors in _terms(dim) for symbol in factors]


def _from_terms(terms: _Terms) -> Dim:
    terms = {factors: weight for factors, weight in terms.items() if weight}
    if not any(terms):
        return terms.get((), 0)
    if (
        len(terms) > _MAX_TERMS
        or max(map(len, terms)) > _MAX_DEGREE
        or max(map(abs, terms.values())) > INT64_MAX
        or sum(symbol.count for factors in terms for symbol in factors) > _MAX_SYMBOLS
    ):
        return unknown_integer()
    for factors, weight in terms.items():
        if (plain := _without_stand_in(factors)) is not None:
            return _from_terms({**terms, factors: 0}) + plain * weight
    return Expr(terms)


def _without_stand_in(factors: tuple[_Symbol, ...]) -> Dim | None:
    """The product with a plain size for a `nonzero_or`, if the other factors are 0 whenever the two differ."""
    for index, symbol in enumerate(factors):
        if symbol.kind == "or" and len(factors) > 1:
            size, _, guard = symbol.operands
            rest = Expr({factors[:index] + factors[index + 1 :]: 1})
            if is_zero_with(rest, guard):
                return rest * size
    return None


def _alone(dim: Dim) -> _Symbol | None:
    if not isinstance(dim, Expr) or len(dim.terms) != 1:
        return None
    [(factors, weight)] = dim.terms.items()
    return factors[0] if len(factors) == weight == 1 else None


def _shared(key: Hashable, symbol: _Symbol) -> Expr:
    if symbol.count > _MAX_SYMBOLS:
        return unknown() if symbol.nonnegative else unknown_integer()
    return Expr({(_interned.setdefault(key, symbol),): 1})


def _symmetric(kind: str, operands: Iterable[Dim], nonnegative: bool) -> Expr:
    members = frozenset(operands)
    return _shared((kind, members), _Symbol(kind, nonnegative, operands=members))


def _operands(kind: str, dim: Dim) -> frozenset[Dim]:
    symbol = _alone(dim)
    return frozenset(symbol.operands) if symbol and symbol.kind == kind else frozenset([dim])


def named(name: str) -> Expr:
    return _shared(name, _Symbol("named", True, name))


def unknown(handle: str | None = None) -> Expr:
    """A size that equals no other."""
    symbol = _Symbol("unknown", True)
    symbol.handle = handle
    return Expr({(symbol,): 1})


def decided_by(size: Dim, operation: Hashable) -> Expr:
    """An unknown size, which is the same wherever this operation meets this size."""
    return _shared(
        ("decided", size, operation), _Symbol("disputed" if is_disputed(size) else "unknown", True)
    )


def unknown_integer() -> Expr:
    """Like `unknown`, but possibly negative, as an entry of Reshape's target is."""
    return Expr({(_Symbol("unknown", False),): 1})


def disputed() -> Expr:
    """An unknown size that ONNX's inference gets wrong, so that a file's declaration of it is no evidence."""
    return Expr({(_Symbol("disputed", True),): 1})


def is_disputed(dim: Dim) -> bool:
    return any(symbol.disputed for symbol in _symbols(dim))


def name_of(dim: Dim) -> str | None:
    symbol = _alone(dim)
    return symbol.name if symbol else None


def handle_of(dim: Dim) -> str | None:
    symbol = _alone(dim)
    return symbol.handle if symbol else None


def evaluate(dim: Dim, size_of: Callable[[Dim], int]) -> int:
    """The dimension's value, given that of each named or unknown size."""

    def value(symbol: _Symbol) -> int:
        operands = [evaluate(each, size_of) for each in symbol.operands]
        match symbol.kind:
            case "divide":
                return _truncated(operands[0], operands[1] or 1)
            case "or":
                return operands[0] or operands[1]
            case "min":
                return min(operands)
            case "max":
                return max(operands)
            case "broadcast":
                return max(operands) if all(operands) else 0
        return size_of(Expr({(symbol,): 1}))

    return sum(weight * math.prod(map(value, factors)) for factors, weight in _terms(dim).items())


def parts(dim: Dim) -> tuple[str, list[Dim]]:
    """The last operation in the dimension's formula, and its operands. A number or a lone size has none."""
    if symbol := _alone(dim):
        return symbol.kind, list(symbol.operands)
    match list(_terms(dim).items()):
        case [] | [((), _)]:
            return "number", []
        case [(factors, weight)]:
            return "product", [*(Expr({(each,): 1}) for each in factors), *[weight] * (weight != 1)]
        case terms:
            return "sum", [_from_terms({factors: weight}) for factors, weight in terms]


def is_unknown(dim: Dim) -> bool:
    """Whether nothing relates this dimension to a number or a named size."""
    return not all(symbol.name for symbol in _symbols(dim))


def is_nonnegative(dim: Dim) -> bool:
    return all(
        weight > 0 and all(symbol.nonnegative for symbol in factors)
        for factors, weight in _terms(dim).items()
    )


def is_positive(dim: Dim) -> bool:
    def is_never_zero(symbol: _Symbol) -> bool:
        if symbol.kind == "or":
            return is_positive(list(symbol.operands)[1])
        return symbol.kind == "max" and any(map(is_positive, symbol.operands))

    return is_nonnegative(dim) and any(all(map(is_never_zero, factors)) for factors in _terms(dim))


def _ways_to_vanish(dim: Dim) -> list[set[_Symbol]]:
    """If the dimension is 0, then so is every symbol of one of these sets."""
    terms = _terms(dim)
    if is_positive(dim):
        return []
    if len(terms) != 1:
        return [{factors[0] for factors in terms if len(factors) == 1} if is_nonnegative(dim) else set()]
    ways = []
    for symbol in _symbols(dim):
        if symbol.kind in ("min", "broadcast"):
            ways += [{symbol, *way} for operand in symbol.operands for way in _ways_to_vanish(operand)]
        elif symbol.kind == "or":
            ways += [{symbol, *way} for way in _ways_to_vanish(next(iter(symbol.operands)))]
        elif not is_positive(Expr({(symbol,): 1})):
            ways.append({symbol})
    return ways


def _vanishes(dim: Dim, zeros: set[_Symbol]) -> bool:
    def is_zero(symbol: _Symbol) -> bool:
        operands = [_vanishes(operand, zeros) for operand in symbol.operands]
        if symbol in zeros or not operands:
            return symbol in zeros
        if symbol.kind in ("min", "broadcast") and symbol.nonnegative:
            return any(operands)
        if symbol.kind == "or":
            return operands[0] and operands[1]
        return operands[0] if symbol.kind == "divide" else all(operands)

    return all(any(map(is_zero, factors)) for factors in _terms(dim))


def is_zero_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is 0 in every run in which `other` is."""
    return any_zero_with([dim], other)


def any_zero_with(sizes: Collection[Dim], other: Dim) -> bool:
    """Whether one of the sizes is 0 in every run in which `other` is."""
    return other in sizes or all(
        any(_vanishes(size, zeros) for size in sizes) for zeros in _ways_to_vanish(other)
    )


def nonzero_or(size: Dim, otherwise: Dim, guard: Dim = 0) -> Dim:
    """`size`, or `otherwise` in a run where that is 0. In such a run `guard` is known to be 0 too."""
    if size == 0:
        return otherwise
    if is_zero_with(otherwise, size) or is_positive(guard):
        return size
    return _shared(("or", size, otherwise, guard), _Symbol("or", True, operands=(size, otherwise, guard)))


def _largest(dim: Dim, bits: int = 64) -> int:
    def of_product(factors: tuple[_Symbol, ...]) -> int:
        if bits == 64 and all(symbol.largest < 2**48 for symbol in factors):
            # Different sizes multiply to a count of elements, which memory keeps far below 64 bits.
            return max((symbol.largest ** factors.count(symbol) for symbol in factors), default=1)
        return math.prod(symbol.largest for symbol in factors)

    return sum(abs(weight) * of_product(factors) for factors, weight in _terms(dim).items())


def wrapped(dim: Dim, bits: int) -> Dim:
    """What a signed integer of this width holds when it is given the value."""
    half = 1 << (bits - 1)
    if isinstance(dim, int):
        return (dim + half) % (2 * half) - half
    return dim if _largest(dim, bits) < half else unknown_integer()


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are unequal in every run."""
    if isinstance(a, int) and isinstance(b, int):
        return a != b
    return a != b and (is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def divide(a: Dim, b: Dim) -> Dim:
    """Integer division towards zero, as ONNX's Div."""
    if isinstance(a, int) and isinstance(b, int):
        return _truncated(a, b)
    exact = divide_exactly(a, b)
    if exact is not None:
        return exact
    if isinstance(b, int) and b > 0 and is_nonnegative(a):
        # (2*n + 1) / 2 is n, as where a stride undoes an upsampling.
        whole = divide_exactly(a - _terms(a).get((), 0) % b, b)
        if whole is not None:
            return whole
    return _shared(
        ("divide", a, b), _Symbol("divide", is_nonnegative(a) and is_nonnegative(b), operands=(a, b))
    )


def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """The polynomial that gives `a` when it is multiplied by `b`, if one is found."""
    if b == 0:
        return None
    if len(_terms(b)) > 1:
        first = parts(b)[1][0]
        guesses = (divide_exactly(_from_terms(dict([term])), first) for term in _terms(a).items())
        return next((guess for guess in guesses if guess is not None and guess * b == a), None)
    [(divisors, divisor_weight)] = _terms(b).items()
    quotient: _Terms = {}
    for factors, weight in _terms(a).items():
        if weight % divisor_weight or any(factors.count(s) < divisors.count(s) for s in divisors):
            return None
        rest = list(factors)
        for symbol in divisors:
            rest.remove(symbol)
        quotient[tuple(rest)] = weight // divisor_weight
    return _from_terms(quotient)


def _at_most(a: Dim, b: Dim) -> bool:
    return is_nonnegative(b - a) or all(is_nonnegative(b - each) for each in _operands("max", a))


def minimum(a: Dim, b: Dim) -> Dim:
    if _at_most(a, b):
        return a
    if _at_most(b, a):
        return b
    return _symmetric(
        "min", _operands("min", a) | _operands("min", b), is_nonnegative(a) and is_nonnegative(b)
    )


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return _symmetric(
        "max", _operands("max", a) | _operands("max", b), is_nonnegative(a) or is_nonnegative(b)
    )


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"{a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for whole, clipped in (a, b), (b, a):
        # Beside a size of 0, whatever stands in for it gives 0 or fails.
        if (symbol := _alone(clipped)) and symbol.kind == "or" and next(iter(symbol.operands)) == whole:
            return whole
        # Position tables are sliced to min(sequence, limit), which never outgrows the sequence.
        if all(dim == whole or is_nonnegative(dim - 1) for dim in _operands("min", clipped)) and (
            whole in _operands("min", clipped)
        ):
            return whole
    # Either may be 1 at run time, so the result is neither of them.
    members = _operands("broadcast", a) | _operands("broadcast", b)
    return _symmetric("broadcast", members, True) if len(members) <= _MAX_TERMS else unknown()


def broadcast(*shapes: Shape) -> Shape:
    if len(shapes) == 1:
        return tuple(shapes[0])
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast_dim(result[axis], dim)
    return tuple(result)


def as_ints(dims: Sequence[Dim] | None) -> list[int] | None:
    """The dimensions, if every one is a plain integer."""
    ints = [dim for dim in dims or () if isinstance(dim, int)]
    return ints if dims is not None and len(ints) == len(dims) else None


def static_size(shape: Shape | None) -> int | None:
    if shape is None:
        return None
    size = 1
    for dim in shape:
        if not isinstance(dim, int):
            return None
        size *= dim
    return size


def describe(shape: Sequence[Dim] | None) -> str:
    return "[unknown rank]" if shape is None else str(list(shape))


def may_equal(a: Shape | None, b: Shape | None) -> bool:
    """False only if the shapes differ in every run."""
    return a is None or b is None or a == b or (len(a) == len(b) and not any(map(differ, a, b)))
