"""Where a model's time goes, and what follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from opfuse.errors import counted

Status = Literal["fused", "fusable", "declined", "not ours"]
STATUSES: tuple[Status, ...] = get_args(Status)

# A smaller share is within the noise of a benchmark, so it earns no advice.
NOTABLE = 0.02
# Smaller shares are shown together.
VISIBLE = 0.005
_UNEXPLAINED = " A run takes far longer than that, so the machine is busy or the model is tiny."
_HANDED_BACK = "fused by opfuse optimize, but a CPU session runs it as plain nodes"
_SHOWN_INPUTS, _SHOWN_OPERATORS = 4, 12


@dataclass(frozen=True)
class Block:
    """The sites of one kind with the same status and reason, or the nodes of one kind that are in no site."""

    kind: str
    status: Status
    # Sites, or nodes if it is not ours.
    count: int
    seconds: float
    # The part that goes to matrix products and convolutions as nodes of their own.
    product_seconds: float = 0.0
    reason: str = ""
    hint: str = ""
    # Declined by the session alone: `optimize` makes fused nodes, which then run as plain ones.
    handed_back: bool = False

    @property
    def extent(self) -> str:
        return counted(self.count, "node" if self.status == "not ours" else "site")

    @property
    def why(self) -> str:
        """The reason, worded so that it agrees with a report in which the site is fused."""
        return f"{_HANDED_BACK}: {self.reason}" if self.handed_back else self.reason


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    nodes: int
    seconds: float
    by_status: Mapping[str, float]


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    shown = ", ".join(f"{name} {list(shape)}" for name, shape in list(shapes.items())[:_SHOWN_INPUTS])
    more = len(shapes) - _SHOWN_INPUTS
    return f"{shown} and {more} more" if more > 0 else shown or "no inputs"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if seconds >= 0.1 else 2 if seconds >= 1e-3 else 3}f}"


@dataclass(frozen=True)
class Shares:
    """All that a profile holds. Blocks and operators are each the whole time, the largest first."""

    model: str
    inputs: Mapping[str, Sequence[int]]
    threads: int
    runs: int
    # One run with the profiler off.
    run_seconds: float
    blocks: Sequence[Block]
    operators: Sequence[OperatorTime]

    @property
    def node_seconds(self) -> float:
        return sum(block.seconds for block in self.blocks)

    def share(self, seconds: float) -> float:
        return seconds / self.node_seconds if seconds else 0.0

    @property
    def by_status(self) -> dict[str, float]:
        return {
            each: sum(block.seconds for block in self.blocks if block.status == each) for each in STATUSES
        }

    def _speedup_without(self, seconds: float) -> float | None:
        left = 1 - self.share(seconds)
        return 1 / left if left > 1e-9 else None

    @property
    def max_speedup(self) -> float | None:
        """If the fusable blocks took no time at all. None if they are the whole model."""
        return self._speedup_without(self.by_status["fusable"])

    @property
    def max_speedup_keeping_products(self) -> float | None:
        """The same, if their matrix products stay as fast as they are."""
        fusable = (block for block in self.blocks if block.status == "fusable")
        return self._speedup_without(sum(block.seconds - block.product_seconds for block in fusable))

    def main_operators(self) -> list[OperatorTime]:
        """The largest operators, and then the rest as one."""
        main = [each for each in self.operators[:_SHOWN_OPERATORS] if self.share(each.seconds) >= VISIBLE]
        rest = self.operators[len(main) :]
        if len(rest) < 2:
            return [*main, *rest]
        parts: dict[str, float] = {
            name: sum(each.by_status.get(name, 0) for each in rest) for name in STATUSES
        }
        nodes = sum(each.nodes for each in rest)
        return [*main, OperatorTime(f"{len(rest)} others", nodes, sum(parts.values()), parts)]

    def conditions(self) -> str:
        threads = f", on {counted(self.threads, 'thread')}" if self.threads else ""
        return f"{milliseconds(self.run_seconds)} ms per run{threads}, with {describe_shapes(self.inputs)}"

    def method(self) -> str:
        return (
            f"Each node's time is its median in {self.runs} runs. "
            f"Under the profiler, they add up to {milliseconds(self.node_seconds)} ms."
        ) + (_UNEXPLAINED if self.run_seconds > 1.5 * self.node_seconds else "")

    def totals(self) -> str:
        return ", ".join(f"{self.share(each):.1%} {name}" for name, each in self.by_status.items() if each)

    def advice(self) -> list[str]:
        """What would free each declined block that is worth the trouble."""
        return [
            f"To fuse {block.extent} of {block.kind} ({self.share(block.seconds):.0%} of the time): {block.hint}."
            for block in self.blocks
            if block.hint and self.share(block.seconds) >= NOTABLE
        ]

    def bound(self) -> str:
        fusable, most, keeping = (
            self.by_status["fusable"],
            self.max_speedup,
            self.max_speedup_keeping_products,
        )
        if not fusable:
            more = " more" if self.by_status["fused"] else ""
            return f"Fusion can gain nothing{more} here: no time goes to fusable blocks."
        if most is None:
            text = "All the time goes to fusable blocks, so only the kernels' speed limits the gain."
        else:
            text = f"Fusion could gain at most {most:.2f}x, if the fusable {self.share(fusable):.1%} took no time."
        if keeping and f"{keeping:.2f}" != f"{most or 0:.2f}":
            text += f" If its matrix products took as long as now, that would be {keeping:.2f}x."
        return text
