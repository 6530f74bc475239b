"""Each command's arguments and output."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

import opfuse
from opfuse.cli.options import (
    FUSED,
    Atol,
    Inputs,
    Model,
    ModelOrShards,
    NoVerify,
    Original,
    OutputFolder,
    OutputModel,
    Passes,
    Plugins,
    Rtol,
    Sizes,
    Skip,
    Target,
    Threads,
    parse_dims,
    parse_sizes,
)
from opfuse.cli.output import say, show_counts, showing_progress
from opfuse.errors import CheckFailedError, OpfuseError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ReportFile = Annotated[Path | None, typer.Option(metavar="R.json|R.html", help="Also write the report.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"opfuse {opfuse.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
    plugin: Plugins = None,
) -> None:
    """Fuse ONNX graphs into Ascend's operators, run them in ONNX Runtime, and export them for ATC."""


@app.command()
def demo(
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")] = Path(
        "opfuse-demo"
    ),
) -> None:
    """Build a small model, fuse it, compare and time both, and write ATC's JSON."""
    from opfuse.cli.demo import run_demo

    run_demo(output)


@app.command()
def optimize(
    model: Model,
    output: OutputModel,
    target: Target = "generic",
    passes: Passes = None,
    skip: Skip = "",
    no_verify: NoVerify = False,
    inputs: Inputs = None,
    report: ReportFile = None,
    dim: Sizes = None,
    plugin: Plugins = None,
    rtol: Rtol = None,
    atol: Atol = None,
) -> None:
    """Fuse a model, check that its outputs stay the same, and write it."""
    from opfuse.cli.files import read_inputs, reading, refuse_to_overwrite
    from opfuse.cli.profile import is_page, profile_or_reason
    from opfuse.core.io import atomic

    wants_page = report is not None and is_page(report)
    if report is not None and report.resolve() == output.resolve():
        raise OpfuseError(f"--report {report} would overwrite the model; give it another name")
    for option, value in ("--inputs", inputs), ("--rtol", rtol), ("--atol", atol):
        if value is not None and no_verify:
            raise OpfuseError(f"{option} is for verifying, so it cannot go with --no-verify")
    with showing_progress(), reading(model, inputs=inputs), contextlib.ExitStack() as stack:
        atomic.Outputs(replaceable=[model]).check(output)
        if report is not None:
            refuse_to_overwrite(model, report)
        given = read_inputs(inputs)
        result = opfuse.optimize(
            model, target, passes, skip, not no_verify, given, parse_sizes(dim), rtol=rtol, atol=atol
        )
        if report is not None:  # it lands only if the model does
            text = result.report.to_html() if wants_page else result.report.to_json()
            file = stack.enter_context(atomic.replacing(report))
            file.write(text.encode(errors="replace"))
            file.flush()
        result.save(output)
        shares = profile_or_reason(output, given, may_run=not no_verify) if wants_page else ""
        if shares:  # only a saved model can be profiled, so the page is written again
            file.seek(0)
            file.write(result.report.to_html(shares).encode(errors="replace"))
            file.truncate()
    show_counts(result.report.before, result.report.after)
    say(result.report)
    if shares and isinstance(shares, str):
        say(f"Not profiled: {shares}")
    say(f"Wrote {output}")


@app.command()
def inspect(
    model: Model,
    target: Target = "generic",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    passes: Passes = None,
    skip: Skip = "",
    dim: Sizes = None,
    plugin: Plugins = None,
) -> None:
    """Say what would be fused, what would not, and why. Nothing is run or written."""
    from opfuse.ascend import summary
    from opfuse.cli.ascend import verdicts_or_none
    from opfuse.cli.files import reading
    from opfuse.hardware.chips import find_chip

    with showing_progress(), reading(model):
        report = opfuse.optimize(model, target, passes, skip, verify=False, dims=parse_sizes(dim)).report
        judged = verdicts_or_none(model, target, parse_sizes(dim)) if find_chip(target) else None
    if as_json and judged:
        print(json.dumps(json.loads(report.to_json()) | {"verdicts": judged[0]}, indent=2))
    elif as_json:
        print(report.to_json(), end="")
    else:
        show_counts(report.before, report.after)
        say(report.decisions())
        for line in summary.verdict_lines(*judged) if judged else ():
            say(line)


@app.command()
def verify(
    original: Original,
    fused: Annotated[Path, FUSED],
    inputs: Inputs = None,
    dim: Sizes = None,
    plugin: Plugins = None,
    rtol: Rtol = None,
    atol: Atol = None,
) -> None:
    """Check that two models, or a model and a shard folder, give the same outputs."""
    from opfuse.cli.files import read_inputs, reading

    with showing_progress(), reading(original, fused, inputs=inputs):
        verdict = (opfuse.verify_shards if fused.is_dir() else opfuse.verify)(
            original, fused, read_inputs(inputs), parse_sizes(dim), rtol=rtol, atol=atol
        )
    if verdict.status != "passed":
        raise CheckFailedError(str(verdict))
    say(verdict)


@app.command()
def bench(
    original: Original,
    fused: Annotated[Path | None, FUSED] = None,
    dim: Sizes = None,
    threads: Threads = 0,
    inputs: Inputs = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Start no round after this long. Four always run.")
    ] = 10,
    plugin: Plugins = None,
) -> None:
    """Time a model against its fused form, in turns, and measure the peak memory of each.

    Without FUSED, the model is fused first.
    """
    from opfuse.cli.bench import run_bench

    run_bench(original, fused, parse_sizes(dim), inputs, threads, seconds)


@app.command()
def profile(
    model: Model,
    inputs: Inputs = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(
            "--dim", metavar="NAME=N", help="A dimension's size in generated inputs; repeat for more."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the profile as JSON.")] = False,
    threads: Threads = 0,
    report: ReportFile = None,
    plugin: Plugins = None,
) -> None:
    """Run a model, and show where its time goes and the most that fusion could gain."""
    from opfuse.cli.profile import run_profile

    run_profile(model, inputs, parse_sizes(dim), threads, as_json, report)


@app.command()
def run(
    model: ModelOrShards,
    inputs: Annotated[Path, typer.Option(metavar="IN.npz", help="One array per input, by name.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.npz", help="One array per output.")],
    backend: Annotated[str, typer.Option(help="native, python or portable.")] = "native",
    threads: Annotated[
        int, typer.Option(min=0, help="Threads per process; 0 is its share of the cores.")
    ] = 0,
    plugin: Plugins = None,
) -> None:
    """Run a model, fused or not, or a shard folder. Under mpiexec, each process runs one shard."""
    from opfuse.cli.running import run_model, run_shards

    (run_shards if model.is_dir() else run_model)(model, inputs, output, backend, threads)


@app.command()
def shard(
    model: ModelOrShards,
    output: OutputFolder,
    ranks: Annotated[int, typer.Option(help="How many ranks share the vocabulary.")],
    plugin: Plugins = None,
) -> None:
    """Write one model per rank, each with its slice of the head."""
    from opfuse.cli.files import reading

    with showing_progress(), reading(model):
        shards = opfuse.shard(model, output, ranks)
    say(shards)
    say(f"Wrote {output}")


@app.command()
def expand(model: Model, output: OutputModel, plugin: Plugins = None) -> None:
    """Turn fused nodes back into standard ONNX."""
    from opfuse.cli.files import reading

    with showing_progress(), reading(model):
        result = opfuse.expand(model)
        result.save(output)
    show_counts(result.report.before, result.report.after)
    say(f"Wrote {output}")


@app.command()
def score(
    model: Model,
    output: OutputModel,
    logits: Annotated[
        str | None, typer.Option(metavar="OUTPUT", help="The output to score, if opfuse cannot tell.")
    ] = None,
    shift: Annotated[bool, typer.Option("--shift", help="Each position predicts the next label.")] = False,
    outputs: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Any of loss, log_prob, entropy and argmax. The default is loss."),
    ] = None,
    keep_logits: Annotated[bool, typer.Option("--keep-logits", help="Give the logits too.")] = False,
    target: Target = "generic",
    no_verify: NoVerify = False,
    inputs: Inputs = None,
    dim: Sizes = None,
    plugin: Plugins = None,
) -> None:
    """Turn a model that ends in logits into one that takes labels and scores them, fused and verified."""
    from opfuse.cli.files import read_inputs, reading
    from opfuse.core.io import atomic

    if inputs is not None and no_verify:
        raise OpfuseError("--inputs is for verifying, so it cannot go with --no-verify")
    with showing_progress(), reading(model, inputs=inputs):
        atomic.Outputs().check(output)
        wanted, given = outputs or "loss", read_inputs(inputs)
        result = opfuse.score(
            model, logits, shift, wanted, keep_logits, target, not no_verify, given, parse_sizes(dim)
        )
        result.save(output)
    show_counts(result.report.before, result.report.after)
    say(result.report)
    say(f"Wrote {output}")


@app.command()
def grad(
    model: ModelOrShards,
    output: OutputModel,
    of: Annotated[
        str, typer.Option(metavar="OUTPUT", help="The output to differentiate; a tensor is summed.")
    ],
    wrt: Annotated[
        list[str], typer.Option(metavar="A,B", help="Inputs and weights, by their original names.")
    ],
    trainable: Annotated[
        bool,
        typer.Option(
            "--trainable", help="Also list those weights as inputs, so that a run can replace them."
        ),
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Add the backward graph, with the outputs A_grad and B_grad."""
    from opfuse.cli.files import reading

    with showing_progress(), reading(model):
        result = opfuse.grad(model, of, wrt, trainable)
        result.save(output)
    show_counts(result.report.before, result.report.after)
    for note in result.report.notes:
        say(note)
    say(f"Wrote {output}")


@app.command()
def atc(
    model: ModelOrShards,
    output: OutputFolder,
    soc: Annotated[str, typer.Option(help="ATC's soc_version, such as Ascend910B3.")],
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N|LOW:HIGH|A,B,C", help="The size, range or gears of an input dimension."),
    ] = None,
    compile_now: Annotated[
        bool,
        typer.Option(
            "--compile", help="Also run compile.sh, on the whole model if nothing is fused; needs CANN."
        ),
    ] = False,
    whole_model: Annotated[bool, typer.Option(help="Write the models for atc --framework=5.")] = True,
    plugin: Plugins = None,
    precision: Annotated[
        str, typer.Option(metavar="origin|fp16", help="fp16 converts the model, as far as its ranges allow.")
    ] = "origin",
    inputs: Inputs = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if ATC would refuse a node.")] = False,
) -> None:
    """Write a folder that Ascend's ATC compiles, with tests and definitions for each operator."""
    from opfuse.cli.ascend import show_export
    from opfuse.cli.files import read_inputs, reading

    if strict and (not whole_model or model.is_dir()):
        raise OpfuseError(
            "--strict judges the whole model, so it cannot go with --no-whole-model or a shard folder"
        )
    with showing_progress(), reading(model, inputs=inputs):
        export = opfuse.export_atc(
            model, output, soc, parse_dims(dim), whole_model, precision, read_inputs(inputs)
        )
    show_export(export)
    if strict:
        export.require_none_refused()
    if compile_now:
        export.compile()


@app.command("atc-check")
def atc_check(
    file: Annotated[Path, typer.Argument(metavar="FILE.json", help="A file for atc --singleop.")],
    soc: Annotated[str | None, typer.Option(help="Also check that this chip runs each operator.")] = None,
    plugin: Plugins = None,
) -> None:
    """Check a single-operator file, and print the .om names that it compiles to."""
    from opfuse.cli.ascend import show_check

    show_check(opfuse.check_atc(file, soc), file)


@app.command()
def twin(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `opfuse atc` wrote.")],
    time_limit: Annotated[
        float, typer.Option(help="Seconds of processor time after which one run counts as a hang.")
    ] = 10.0,
) -> None:
    """Compile DIR/kernels for this CPU, run each operator on awkward sizes, and compare it with NumPy."""
    from opfuse.cli.twin import run_twin

    run_twin(folder, time_limit)


@app.command()
def info(plugin: Plugins = None) -> None:
    """Show the back ends, passes, operators and chips of this install."""
    from opfuse.cli.info import show_info

    show_info()
