"""Runs a model under ONNX Runtime's profiler, and times each node of the graph that it really runs."""

import contextlib
import itertools
import json
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from opfuse.core import io, signals
from opfuse.errors import OpfuseError
from opfuse.runtime.handover import FOLDER_SETTING, Loadable
from opfuse.runtime.runner import Runner, quiet_options, translated
from opfuse.runtime.session import InferenceSession

# The first run plans the memory, and the second one first touches it.
_WARM_UP_RUNS = 2
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 25, 1.0
_GRAPH, _WEIGHTS = "graph.onnx", "weights"


class Kernel:
    """A node of the graph as ONNX Runtime has optimised it."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.name, self.domain, self.op_type = node.name, node.domain, node.op_type
        self.operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        self.inputs, self.outputs = list(filter(None, node.input)), list(filter(None, node.output))
        self.bodies = [list(map(Kernel, each.g.node)) for each in node.attribute if each.HasField("g")]


def _all_kernels(graph: Sequence[Kernel]) -> Iterator[Kernel]:
    for kernel in graph:
        yield kernel
        for body in kernel.bodies:
            yield from _all_kernels(body)


class Event(NamedTuple):
    """One call of a node, in microseconds. `inner` are the calls in its subgraph."""

    name: str
    op_type: str
    start: int
    duration: int
    inner: Sequence["Event"]


@dataclass(frozen=True)
class Trace:
    kernels: Sequence[Kernel]
    # The median time in one run of each node that ran, without that of the nodes in its subgraphs.
    seconds: Mapping[Kernel, float]
    runs: int
    # The median run with the profiler off.
    run_seconds: float


def events_by_run(records: Sequence[Mapping[str, Any]], graph: Sequence[Kernel]) -> Iterator[list[Event]]:
    """The main graph's events in each whole run. An event is recorded as it ends, so after those within it."""
    with_bodies = {kernel.op_type for kernel in _all_kernels(graph) if kernel.bodies}
    events: list[Event] = []
    for record in records:
        if record["cat"] == "Session" and record["name"] == "model_run":
            yield events
            events = []
        elif record["cat"] == "Node" and record["name"].endswith("_kernel_time"):
            op_type, start, inner = record["args"]["op_name"], record["ts"], []
            while op_type in with_bodies and events and events[-1].start >= start:
                inner.append(events.pop())
            name = record["name"].removesuffix("_kernel_time")
            events.append(Event(name, op_type, start, record["dur"], inner[::-1]))


def _add_times(events: Sequence[Event], graphs: Sequence[Sequence[Kernel]], times: Counter[Kernel]) -> None:
    """The events are those of one of the graphs, which may have run many times."""
    names = {event.name for event in events}
    taken = max(graphs, key=lambda graph: sum(kernel.name in names for kernel in graph))
    # ONNX Runtime leaves some of its own nodes unnamed. It saves them in the order in which they run.
    alike = defaultdict(list)
    for kernel in taken:
        alike[kernel.name, kernel.op_type].append(kernel)
    turns = {key: itertools.cycle(kernels) for key, kernels in alike.items()}
    for event in events:
        turn = turns.get((event.name, event.op_type)) or turns.get(("", event.op_type))
        if turn is None:
            raise OpfuseError(f"ONNX Runtime timed a {event.op_type} '{event.name}' that is not in its graph")
        kernel = next(turn)
        times[kernel] += max(event.duration - sum(each.duration for each in event.inner), 0)
        if event.inner:
            _add_times(event.inner, kernel.bodies, times)


def node_seconds(runs: Sequence[Sequence[Event]], graph: Sequence[Kernel]) -> dict[Kernel, float]:
    samples: list[Counter[Kernel]] = [Counter() for _ in runs]
    for events, times in zip(runs, samples, strict=True):
        _add_times(events, [graph], times)
    ran = dict.fromkeys(kernel for times in samples for kernel in times)
    return {kernel: statistics.median(times[kernel] for times in samples) / 1e6 for kernel in ran}


class _SavingSession(InferenceSession):
    """Saves the very graph that it runs. With the option set from the start, it would save the portable one."""

    def __init__(self, model: io.ModelSource, options: Any, graph: Path) -> None:
        self._graph_file = graph
        super().__init__(model, options)

    def _hand_over(self, loadable: Loadable) -> None:
        self._options.optimized_model_filepath = str(self._graph_file)
        try:
            super()._hand_over(loadable)
        finally:
            self._options.optimized_model_filepath = ""


class Tracer(Runner):
    def __init__(self, model: io.ModelSource, data_folder: str, threads: int, scratch: Path) -> None:
        options = quiet_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
        if data_folder:
            options.add_session_config_entry(FOLDER_SETTING, data_folder)
        # ONNX Runtime cannot save a graph without its weights, so they go nowhere.
        (scratch / _WEIGHTS).symlink_to(os.devnull)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _WEIGHTS)
        with translated("load the model"):
            self.session = _SavingSession(model, options, scratch / _GRAPH)
        self._names = [output.name for output in self.session.get_outputs()]
        saved = onnx.ModelProto.FromString((scratch / _GRAPH).read_bytes())
        self._graph = list(map(Kernel, saved.graph.node))

    def _time_runs(self, feed: Mapping[str, Any]) -> list[float]:
        times: list[float] = []
        while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
            start = time.perf_counter()
            self(feed)
            times.append(time.perf_counter() - start)
        return times

    def trace(self, feed: Mapping[str, Any]) -> Trace:
        for _ in range(_WARM_UP_RUNS):
            self.run(feed)
        count = len(self._time_runs(feed))
        records = json.loads(Path(self.session.end_profiling()).read_bytes())
        # Runs are missing at the end if the profiler was full.
        runs = list(events_by_run(records, self._graph))[_WARM_UP_RUNS:][-count:]
        if not runs:
            raise OpfuseError(
                "the model runs more nodes than ONNX Runtime's profiler holds; use smaller inputs"
            )
        seconds = node_seconds(runs, self._graph)
        return Trace(
            list(_all_kernels(self._graph)), seconds, len(runs), statistics.median(self._time_runs(feed))
        )


@contextlib.contextmanager
def tracer(model: io.Serialized, threads: int) -> Iterator[Tracer]:
    with (
        signals.cleaning_up(),
        tempfile.TemporaryDirectory(prefix="opfuse-") as scratch,
        model.in_place() as (loadable, folder),
    ):
        opened = Tracer(loadable, folder, threads, Path(scratch))
        try:
            yield opened
        finally:
            opened.session.end_profiling()  # or it would write its file after the folder has gone
