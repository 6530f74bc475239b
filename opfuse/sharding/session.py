"""Runs a shard folder: every rank in turn, or one rank of a job."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse import plugins
from opfuse.core import io
from opfuse.core.graph.facts import Array
from opfuse.core.inference import infer, interface
from opfuse.errors import OpfuseError, counted, did_you_mean
from opfuse.runtime.runner import Runner
from opfuse.sharding import manifest, stages
from opfuse.sharding.collectives import Collective, InProcess, require_same, together
from opfuse.sharding.manifest import Manifest
from opfuse.sharding.pieces import span_of


class ShardedSession:
    """Without a `collective`, every rank runs in this process, and outputs are whole. With one, every process
    makes the same calls with the same inputs, and gets its own slice of a sliced output.

    Without `keep_loaded`, only one rank's weights are in memory at a time, and each run loads them again.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        backend: str = "native",
        threads: int = 0,
        collective: Collective | None = None,
        keep_loaded: bool = True,
    ) -> None:
        self._folder, self._backend, self._threads, self._keep_loaded = (
            Path(folder),
            backend,
            threads,
            keep_loaded,
        )
        self._runners: dict[tuple[int, int], Runner] = {}
        self._collective = collective or InProcess(Manifest.read(self._folder).ranks)
        self.manifest = together(self._collective, self._checked_manifest)
        require_same(
            self._collective,
            self.manifest.identity,
            "shards of different models; copy one folder to every host",
        )
        together(self._collective, self._load)

    def _checked_manifest(self) -> Manifest:
        listing = Manifest.read(self._folder)
        if listing.ranks != self._collective.size:
            raise OpfuseError(
                f"{self._folder} has shards for {counted(listing.ranks, 'rank')}, but the job has "
                f"{self._collective.size}; start it with mpiexec -n {listing.ranks}, or shard again"
            )
        listing.check_files(self._folder, self._collective.ranks)
        return listing

    def _load(self) -> None:
        plugins.load_installed()
        # The model's inputs and outputs, for callers. A sliced weight is no input that they must give.
        self.interface = io.load(self._folder / manifest.WHOLE_GRAPH)
        self._stored = {each.whole for each in self.manifest.layout.weights}
        self._stages = {}
        for rank in self._collective.ranks:
            model = io.load(self._folder / manifest.model_name(rank))
            self._require_layout(model)
            infer(model)
            self._stages[rank] = stages.of(model, self.manifest.layout)

    def _require_layout(self, model: ir.Model) -> None:
        layout = self.manifest.layout
        inputs = {each.name for each in model.graph.inputs} - {
            each.name for each in self.interface.graph.inputs
        }
        outputs = {each.name for each in model.graph.outputs}.difference(self.output_names)
        added = {each.receive for each in layout.exchanges} | {each.piece for each in layout.inputs}
        if (inputs, outputs) != (added, {each.send for each in layout.exchanges}):
            raise OpfuseError(
                f"{self._folder / manifest.NAME} does not describe these shards; shard the model again"
            )

    @property
    def required_inputs(self) -> list[ir.Value]:
        return [
            value for value in interface.required_inputs(self.interface) if value.name not in self._stored
        ]

    @property
    def output_names(self) -> list[str]:
        return [value.name or "" for value in self.interface.graph.outputs]

    def conform(self, input_feed: Mapping[str, Array]) -> dict[str, Array]:
        fixed = self._stored.difference(self.manifest.replaceable)
        inputs = [value for value in self.interface.graph.inputs if value.name not in fixed]
        return interface.conform_to(inputs, self.required_inputs, input_feed)

    def _feed_of(self, rank: int, feed: Mapping[str, Array]) -> dict[str, Any]:
        own = dict(feed)
        for each in self.manifest.layout.inputs:
            if (whole := feed.get(each.whole)) is not None:
                span = span_of(whole.shape[each.axis], rank, self.manifest.ranks)
                own[each.piece] = np.ascontiguousarray(
                    whole[(slice(None),) * each.axis + (slice(span.start, span.stop),)]
                )
        return own

    def _run_stage(self, rank: int, index: int, values: dict[str, Any]) -> None:
        stage = self._stages[rank][index]
        if stage.skeleton.graph.output:
            runner = self._runners.get((rank, index)) or Runner.of(stage, self._backend, self._threads)
            if self._keep_loaded:
                self._runners[rank, index] = runner
            names = [each.name for each in stage.skeleton.graph.input]
            values.update(runner({name: values[name] for name in names if name in values}))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Array]) -> list[Any]:
        known = self.output_names
        if unknown := [name for name in output_names or () if name not in known]:
            raise OpfuseError(f"the model has no output '{unknown[0]}'{did_you_mean(unknown[0], known)}")
        return list(map(self.run_by_name(input_feed).__getitem__, output_names or known))

    def run_by_name(self, input_feed: Mapping[str, Array]) -> dict[str, Any]:
        feed, layout = self.conform(input_feed), self.manifest.layout
        values = {rank: self._feed_of(rank, feed) for rank in self._collective.ranks}
        for index, exchange in enumerate([*layout.exchanges, None]):
            for rank, own in values.items():
                self._run_stage(rank, index, own)
            if exchange is not None:
                received = getattr(self._collective, exchange.kind)(
                    [own.pop(exchange.send) for own in values.values()]
                )
                for own in values.values():
                    own[exchange.receive] = received
        axes = {each.whole: each.axis for each in layout.outputs if len(values) > 1}
        parts = list(values.values())
        return {
            name: np.concatenate([own[name] for own in parts], axes[name]) if name in axes else parts[0][name]
            for name in self.output_names
        }
