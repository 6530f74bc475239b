"""The original's answers, which every model in the folder has to give."""

import copy
import dataclasses
import functools
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from opfuse import precision
from opfuse.core import io, progress
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of
from opfuse.core.inference import infer, interface
from opfuse.core.io import protos
from opfuse.errors import BadInputsError, CheckFailedError, OpfuseError, counted
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification import samples, verify
from opfuse.verification.comparison import Tolerance, compare, narrowest
from opfuse.verification.inputs import Feed, Inputs
from opfuse.verification.pair import LOOP_SECONDS
from opfuse.verification.samples import Sample
from opfuse.verification.verifier import require_room

# Without inputs to run, a model with more weights than this is not loaded.
_MOST_WEIGHTS = 2**31
# How ONNX Runtime says that it lacks an operator for a dtype.
_NO_KERNEL = "Could not find an implementation"


@dataclass(frozen=True)
class Check:
    """`status` is passed or not possible. Each output's error is absolute, and in float16 relative to its size."""

    status: str
    detail: str
    errors: Mapping[str, float] = dataclasses.field(default_factory=dict)


def _with_inputs_named(proto: onnx.ModelProto, names: Mapping[str, str]) -> None:
    for graph in protos.graphs(proto):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]


def _require_few_weights(model: ir.Model) -> None:
    values = (value for graph in graphs.graphs_within(model.graph) for value in graph.initializers.values())
    stored = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    if stored > _MOST_WEIGHTS:
        raise OpfuseError(f"it has {stored / 2**30:.1f} GiB of weights, which are loaded only with --inputs")


class Yardstick:
    def __init__(
        self, source: io.ModelSource, sizes: Sequence[Mapping[str, int]], given: Feed | None
    ) -> None:
        """The original runs on the `given` inputs, or else on generated ones for each of the `sizes`."""
        self._source, self._is_given = source, given is not None
        self._model = io.load(source)
        has_loop = any(
            graphs.is_op(node, "Loop")
            for root in graphs.roots(self._model)
            for node in graphs.all_nodes(root)
        )
        self._patience = LOOP_SECONDS if has_loop and given is None else None
        self.samples: list[Sample] = []
        # Why there are no samples.
        self.obstacle = ""
        self._random_outputs: list[str] = []
        try:
            self.samples = self._run_original(sizes, given)
        except BadInputsError:
            raise
        except OpfuseError as error:
            self.obstacle = str(error)
        values = (
            value
            for graph in graphs.graphs_within(self._model.graph)
            for value in graphs.defined_values(graph)
        )
        self._tolerance = Tolerance(through=narrowest(map(dtype_of, values)))

    def _run_original(self, sizes: Sequence[Mapping[str, int]], given: Feed | None) -> list[Sample]:
        progress.step("Running the original")
        infer(self._model, sizes[-1])
        require_room(self._model, math.inf)
        if given is None:
            _require_few_weights(self._model)
        run = functools.partial(Runner(self._source).run, seconds=self._patience)
        found = []
        if given is not None:
            try:
                found.append(Sample(given, run(given)))
            except RunError as error:
                raise BadInputsError(f"the original fails on these inputs. {error}") from error
        for each in sizes if given is None else ():
            infer(self._model, each)
            inputs = Inputs(interface.required_inputs(self._model), graphs.all_nodes(self._model.graph))
            found += samples.generated(run, inputs)[: 2 if len(sizes) == 1 else 1]
        again = run(found[0].feed)
        steady = [name for name, value in found[0].expected.items() if not compare(value, again[name]).fault]
        self._random_outputs = [name for name in found[0].expected if name not in steady]
        if not steady:
            raise OpfuseError("the original gives other results each time that it runs")
        return [Sample(each.feed, {name: each.expected[name] for name in steady}) for each in found]

    def check(self, name: str, model: io.Serialized, renamed: Mapping[str, str], is_float16: bool) -> Check:
        """Raises CheckFailedError if the model gives other answers. `renamed` maps old input names to new."""
        if self.obstacle:
            return Check("not possible", self.obstacle)
        progress.step(f"Running {name}")
        model = dataclasses.replace(model, skeleton=copy.deepcopy(model.skeleton))
        _with_inputs_named(model.skeleton, {new: old for old, new in renamed.items()})
        if is_float16:
            precision.as_on_a_chip(model.skeleton)
        try:
            run = Runner.of(model).run
            results = [run(each.feed, self._patience and 10 * self._patience) for each in self.samples]
        except RunError as error:
            if _NO_KERNEL in str(error) and not is_float16:
                return Check("not possible", str(error))
            raise CheckFailedError(
                f"the original runs but {name} does not, so nothing was written. {error}"
            ) from error
        del run
        inputs = "the given inputs" if self._is_given else counted(len(self.samples), "generated input")
        errors: dict[str, float] = {}
        examined = []
        for sample, actual in zip(self.samples, results, strict=True):
            if is_float16:
                found = _float16_errors(name, sample, actual)
            else:
                differences = {
                    key: compare(want, actual[key], self._tolerance) for key, want in sample.expected.items()
                }
                if any(each.fault for each in differences.values()):
                    examined.append(self._examine(name, model, sample))
                found = {key: each.worst for key, each in differences.items() if each.informative}
            errors |= {key: max(error, errors.get(key, 0)) for key, error in found.items()}
        if examined:
            return next((each for each in examined if each.status != "passed"), examined[0])
        if not errors and is_float16:
            raise CheckFailedError(
                f"float16 cannot be checked, since no output held a finite number on {inputs}. Try real --inputs"
            )
        if not errors:
            return Check("not possible", f"no output held a finite number on {inputs}")
        detail = f"the outputs agree on {inputs}"
        if self._random_outputs:
            detail += f". Not compared, as random: {', '.join(map(repr, self._random_outputs))}"
        return Check("passed", detail, errors)

    def _examine(self, name: str, model: io.Serialized, sample: Sample) -> Check:
        """The verifier tells a wrong site from a model that magnifies rounding."""
        with tempfile.TemporaryDirectory(prefix="opfuse-") as folder:
            model.save(path := Path(folder, "model.onnx"))
            try:
                verdict = verify(self._source, path, sample.feed)
            except CheckFailedError as error:
                raise CheckFailedError(
                    f"{name} differs from the original, so nothing was written: {error}"
                ) from None
        return Check(
            verdict.status, verdict.detail, dict(verdict.errors or {}) if verdict.scope == "model" else {}
        )


def _float16_errors(name: str, sample: Sample, actual: Feed) -> dict[str, float]:
    errors = precision.errors(sample.expected, {key: actual[key] for key in sample.expected})
    for each in errors:
        if not each.ok:
            raise CheckFailedError(
                f"in float16, the output '{each.name}' of {name} is off by {each.error:.2g} of its size, where "
                f"{each.tolerance:.2g} is allowed, so nothing was written. Try real --inputs"
            )
    telling = {key for key, want in sample.expected.items() if compare(want, want).informative}
    return {each.name: each.error for each in errors if each.name in telling}
