"""The shell scripts that call ATC on a machine with CANN."""

import shlex
from collections.abc import Sequence

from opfuse.ascend.chips import Chip

NO_ATC = "atc is not on PATH: install the CANN toolkit and the ops package for the chip, then source CANN's set_env.sh"
OM_FOLDER = "op_models"

_OPENING = f"""set -eu
cd -- "$(dirname -- "$0")"
if ! command -v atc >/dev/null 2>&1; then
  echo {shlex.quote(NO_ATC)} >&2
  exit 127
fi
"""


def _script(comments: Sequence[str], body: str) -> str:
    return "#!/bin/sh\n" + "".join(f"# {line}\n" for line in comments) + body


def _atc(chip: Chip, *arguments: str) -> str:
    # ATC's documented default precision would force float16.
    return shlex.join(["atc", *arguments, f"--soc_version={chip.name}", "--precision_mode_v2=origin"])


def singleop_script(chip: Chip, entry_names: Sequence[str], caveats: Sequence[str]) -> str:
    comments = ["Compiles each entry of ops.json. Further arguments go to atc.", *caveats]
    if not entry_names:
        return _script(comments, f"echo 'ops.json is empty: {chip.name} runs no fused node of this model'\n")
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


def whole_model_script(chip: Chip, input_shape: str, notes: Sequence[str]) -> str:
    shapes = [f"--input_shape={input_shape}"] if input_shape else []
    return _script(
        [
            "./compile.sh compiles expanded.onnx. ./compile.sh fused compiles fused.onnx, which needs the plugin.",
            *notes,
        ],
        f"""{_OPENING}
name=${{1:-expanded}}
case "$name" in
  expanded | fused) ;;
  *) echo "usage: $0 [expanded|fused]" >&2; exit 2 ;;
esac
{_atc(chip, "--framework=5", *shapes)} --model="$name.onnx" --output="$name"
""",
    )
