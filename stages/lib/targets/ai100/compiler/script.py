"""Writes compile.sh, which calls the compiler on a machine that has the SDK and nothing of ours."""

import shlex
from pathlib import Path

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.ai100.compiler.arguments import PathFlag, arguments
from stages.lib.targets.ai100.compiler.inputs import ADAPTER_IDS, BINARY, GRAPH, QPC
from stages.lib.targets.ai100.compiler.node_precision import NODE_PRECISION, NODE_PRECISION_FLAG
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.options import Hardware

SCRIPT = "compile.sh"
TEMPLATE = """\
#!/bin/sh
# Compiles the {part} program into {qpc}/ beside this script.
# Usage: {script} [SDK folder, default {root}]
set -eu
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
sdk=${{1:-{root}}}

{choice}
else
  echo "$sdk/exec has no executable {names}. Give the SDK's folder as the argument." >&2
  exit 2
fi

# The compiler looks for the weights beside the graph. In a pack, the graph is there already.
graph="$here.onnx"
if [ -f "$here/{graph}" ]; then
  graph=$(mktemp "$here/../.compiling-XXXXXX")
  trap 'rm -f "${{graph%.onnx}}" "$graph"' EXIT
  trap 'exit 130' HUP INT TERM
  graph="$graph.onnx"
  cp "$here/{graph}" "$graph"
fi

fp32_nodes=
if [ -s "$here/{node_precision}" ]; then fp32_nodes=$here/{node_precision}; fi

# The compiler refuses a folder that exists. An earlier program is kept until there is a new one.
if [ -e "$here/{qpc}" ]; then
  rm -rf "$here/{qpc}.earlier"
  mv "$here/{qpc}" "$here/{qpc}.earlier"
fi
if "$@" \\
  -m="$graph" \\
{arguments}
  && [ -s "$here/{qpc}/{binary}" ]; then
  rm -rf "$here/{qpc}.earlier"
  if [ -f "$here/{adapter_ids}" ]; then cp "$here/{adapter_ids}" "$here/{qpc}"; fi
  echo "Built $here/{qpc}"
else
  rm -rf "$here/{qpc}"
  if [ -e "$here/{qpc}.earlier" ]; then mv "$here/{qpc}.earlier" "$here/{qpc}"; fi
  echo "The compiler built no {part} program." >&2
  exit 1
fi
"""


def write_script(out: Path, spec: ProgramSpec, hardware: Hardware) -> None:
    words = [*map(_shell_word, arguments(spec.part, spec.precision, hardware))]
    compilers = sdk.compilers_for(words)
    choices = (
        f'if [ -x "$sdk/exec/{name}" ]; then\n  set -- "$sdk/exec/{name}" {shlex.join(first)}'
        for name, first in compilers.items()
    )
    text = TEMPLATE.format(
        part=spec.part.name,
        script=SCRIPT,
        root=sdk.DEFAULT_ROOT,
        choice="\nel".join(choices),
        names=" or ".join(compilers),
        arguments="\n".join(f"  {word} \\" for word in words),
        graph=GRAPH,
        node_precision=NODE_PRECISION,
        qpc=QPC,
        binary=BINARY,
        adapter_ids=ADAPTER_IDS,
    )
    (out / SCRIPT).write_bytes(text.encode())
    (out / SCRIPT).chmod(0o755)


def _shell_word(argument: str | PathFlag) -> str:
    if isinstance(argument, PathFlag) and argument.flag == NODE_PRECISION_FLAG:
        return f'${{fp32_nodes:+"{argument.flag}=$fp32_nodes"}}'
    if isinstance(argument, PathFlag):
        return f'{argument.flag}="$here/{argument.name}"'
    flag, _, value = argument.partition("=")
    if value.startswith("~/"):
        return f'{shlex.quote(flag)}="$HOME"{shlex.quote(value[1:])}'
    return shlex.quote(argument)
