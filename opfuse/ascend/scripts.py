"""The shell scripts that call ATC on a machine with CANN."""

import shlex
from collections.abc import Sequence

from opfuse.ascend.input_shapes import InputShapes
from opfuse.hardware.chips import Chip

NO_ATC = "atc is not on PATH: install the CANN toolkit and the ops package for the chip, then source CANN's set_env.sh"
OM_FOLDER = "op_models"
WHOLE_MODEL_SCRIPT = "whole_model/compile.sh"

_OPENING = f"""set -eu
cd -- "$(dirname -- "$0")"
if ! command -v atc >/dev/null 2>&1; then
  echo {shlex.quote(NO_ATC)} >&2
  exit 127
fi
"""


def _script(comments: Sequence[str], body: str) -> str:
    return "#!/bin/sh\n" + "".join(f"# {line}\n" for each in comments for line in each.splitlines()) + body


def _atc(chip: Chip, *arguments: str) -> str:
    # ATC's documented default precision would force float16.
    return shlex.join(["atc", *arguments, f"--soc_version={chip.name}", "--precision_mode_v2=origin"])


def _stop(message: str) -> str:
    return f"printf '%s\\n' {shlex.quote(message)} >&2; exit 2"


def nothing_to_compile(chip: Chip) -> str:
    return f"there is nothing to compile: {chip.name} runs no fused node of this model, and no whole model was written"


def script_without_entries(chip: Chip, has_whole_model: bool) -> str:
    if not has_whole_model:
        return _script(["ops.json is empty."], _stop(nothing_to_compile(chip)) + "\n")
    return _script(
        ["ops.json is empty, so this compiles the whole model. Further arguments go to atc."],
        f'exec sh "$(dirname -- "$0")/{WHOLE_MODEL_SCRIPT}" "$@"\n',
    )


def singleop_script(chip: Chip, entry_names: Sequence[str], caveats: Sequence[str]) -> str:
    comments = ["Compiles each entry of ops.json. Further arguments go to atc.", *caveats]
    expected = "\n".join(f"{OM_FOLDER}/{name}.om" for name in entry_names)
    return _script(
        comments,
        f"""{_OPENING}
expected='
{expected}
'
# An earlier run's files must not pass for this one's.
rm -f -- {OM_FOLDER}/[0-9]*_*.om
mkdir -p {OM_FOLDER}
status=0
{_atc(chip, "--singleop=ops.json", f"--output={OM_FOLDER}")} "$@" || status=$?

# atc's exit status may reflect only the last entry.
for file in $expected; do
  if [ ! -f "$file" ]; then
    echo "atc did not write $file" >&2
    [ "$status" -ne 0 ] || status=1
  fi
done
[ "$status" -ne 0 ] || echo "Compiled every entry into {OM_FOLDER}"
exit "$status"
""",
    )


def _shape_guard(obstacle: str) -> str:
    return f"""case " $* " in
  *" --input_shape"[=\\ ]*) ;;
  *) {_stop(obstacle)} ;;
esac
"""


def whole_model_script(chip: Chip, shapes: InputShapes, notes: Sequence[str]) -> str:
    guard = _shape_guard(shapes.obstacle) if shapes.obstacle else ""
    return _script(
        [
            "./compile.sh compiles expanded.onnx, and ./compile.sh built_in the same with NPU* nodes.",
            "./compile.sh fused compiles fused.onnx, which needs the plugins.",
            "Further arguments go to atc.",
            *notes,
        ],
        f"""{_OPENING}
name=expanded
case "${{1:--}}" in
  expanded | built_in | fused) name=$1; shift ;;
  -*) ;;
  *) echo "usage: $0 [expanded|built_in|fused] [ATC FLAGS...]" >&2; exit 2 ;;
esac
if [ ! -f "$name.onnx" ]; then
  echo "this folder has no $name.onnx" >&2
  exit 2
fi
{guard}{_atc(chip, "--framework=5", *shapes.flags)} --model="$name.onnx" --output="$name" "$@"
""",
    )
