"""The folder's README.md."""

import textwrap

from opfuse.ascend import summary

_PLUGINS = """\
## Install the parser plugins

Only `fused.onnx` needs them. This needs nlohmann's JSON header, and changes nothing in CANN's folders.

    cd whole_model
    mkdir -p parsers/framework/onnx
    c++ -std=c++17 -fPIC -D_GLIBCXX_USE_CXX11_ABI=0 -I"$ASCEND_HOME_PATH/include" -c *_plugin.cc
    c++ -shared *_plugin.o -L"$ASCEND_HOME_PATH/lib64" -lregister -lgraph -o libcust_onnx_parsers.so
    mv libcust_onnx_parsers.so parsers/framework/onnx/
    export ASCEND_CUSTOM_OPP_PATH="$PWD/parsers${ASCEND_CUSTOM_OPP_PATH:+:$ASCEND_CUSTOM_OPP_PATH}"
"""

_KERNELS = """\
## Install the generated kernels

`ops.json` and `fused.onnx` call the Ascend C operators in `kernels/`. No other model needs them.
The first command checks them on any machine with opfuse and a C++ compiler, also after you have edited one.

    opfuse twin .
    kernels/make_project.sh project
    (cd project && ./build.sh && build_out/custom_opp_*.run --install-path="$PWD/installed")
    . project/installed/vendors/*/bin/set_env.bash
"""

_UNCONFIRMED = """\
## What is unconfirmed

Nothing here has run on an NPU or through `atc`.

- A confirmed node has a parser plugin in Huawei's published source. It may still lack a kernel for this chip or dtype.
- A node that is not found may have a plugin that Huawei has not published.
- Models are verified in ONNX Runtime, where each `NPU*` node has the meaning that Huawei documents.
  A chip may round otherwise.
- The recipe for the parser plugins is untried, and no generated kernel has been built with CANN.
"""

_CONTENTS = {
    "whole_model/": "The models for `atc --framework=5`, and the script that compiles one",
    "ops.json": "Each distinct fused node, for `atc --singleop`",
    "kernels/": "The Ascend C operators that opfuse generated, and a script that makes a project of them",
    "msopst/": "Test cases that check each operator on the device",
    "msopgen/": "Each operator's definition. Never install one of Huawei's own operators from it",
    "mindspore/": "Each operator's op-info",
    "manifest.json": "Everything that opfuse found, node by node",
}


def _as_code(lines: list[str]) -> str:
    """Indented, so that no name from the model can be read as Markdown."""
    return textwrap.indent("\n".join(part for line in lines for part in line.splitlines()), "    ") + "\n"


def _routes(manifest: summary.Record) -> list[str]:
    if not (routes := summary.routes(manifest)):
        return ["There is nothing to compile: the chip runs no fused node, and no whole model was written.\n"]
    (command, what), *others = routes
    return [
        "Copy this folder to a machine with CANN, and source CANN's `set_env.sh`.\n",
        f"Try this first. It compiles {what}. Further arguments go to `atc`.\n",
        _as_code([f"./{command}"]),
        "".join(f"- `./{command}` compiles {what}.\n" for command, what in others),
    ]


def _contents(files: list[str]) -> str:
    present = [path for path in _CONTENTS if any(each.startswith(path) for each in [*files, "manifest.json"])]
    return "| Path | Contents |\n|---|---|\n" + "".join(
        f"| `{path}` | {_CONTENTS[path]} |\n" for path in present
    )


def text(manifest: summary.Record) -> str:
    parts = [
        f"# A model for an {manifest['soc_version']}\n",
        *_routes(manifest),
        _contents(manifest["files"]),
    ]
    if found := [*summary.findings(manifest), *manifest["notes"]]:
        parts += ["## What opfuse found\n", _as_code(found)]
    if manifest["kernels"]:
        formulas = [f"{each['source']}: {'; '.join(each['formula'])}" for each in manifest["kernels"]]
        parts += [_KERNELS, "They compute:\n", _as_code(formulas)]
    if any(name.startswith("whole_model/") and name.endswith("_plugin.cc") for name in manifest["files"]):
        parts.append(_PLUGINS)
    return "\n".join(filter(None, [*parts, _UNCONFIRMED]))
