"""Makes the compiler's command line, for both the build and compile.sh."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.compiler import inputs
from stages.lib.targets.ai100.compiler.node_precision import NODE_PRECISION, NODE_PRECISION_FLAG
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.options import Hardware, Settings, check_precision, sdk_root, sdk_version
from stages.lib.targets.compile_options import CompileOptions, VendorCall, VendorOptions


@dataclass(frozen=True)
class PathFlag:
    """Holds a flag whose value is a path in one of the build's folders."""

    flag: str
    folder: Literal["prepared", "out"]
    name: str


def arguments(part: Part, precision: Precision, hardware: Hardware) -> list[str | PathFlag]:
    """Return the arguments that follow `sdk.compilers_for`'s own, and the one that names the graph."""
    is_bf16 = precision is Precision.BF16
    switches = {
        f"{sdk.CHIP_FLAG}={hardware.chip}": hardware.chip != sdk.DEFAULT_CHIP,
        "-retained-state": part.graph.keeps_state,
        "-convert-to-fp16": not is_bf16,
        "-mxfp6-matmul": precision == Precision.MXFP6,
        f"-aic-num-cores={hardware.num_cores}": True,
        f"-mos={hardware.mos}": hardware.mos is not None,
        "-aic-enable-depth-first": hardware.depth_first,
        "-split-model-io": part.shares_state,
        **dict.fromkeys(hardware.extra_flags, True),
        "-sub-functions": hardware.sub_functions,
    }
    prepared = {
        NODE_PRECISION_FLAG: NODE_PRECISION if hardware.has_fp32_nodes else None,
        "-mdp-load-partition-config": inputs.partition_file(hardware),
        "-network-specialization-config": inputs.SPECIALIZATIONS,
        "-custom-IO-list-file": inputs.CUSTOM_IO if hardware.mxint8_kv_cache or not is_bf16 else None,
    }
    return [
        *(flag for flag, wanted in switches.items() if wanted),
        *(PathFlag(flag, "prepared", name) for flag, name in prepared.items() if name),
        PathFlag("-aic-binary-dir", "out", inputs.QPC),
    ]


def vendor_call(settings: Settings, options: CompileOptions[Hardware]) -> VendorCall | None:
    """Describe the compiler's call, or return None where there is no SDK and none is named."""
    check_precision(options.hardware, options.precision)
    if (version := sdk_version(settings)) is None:
        return None
    argv, prepared = ["-m={graph}"], [inputs.GRAPH]
    files: dict[str, Path] = {}
    for argument in arguments(options.part, options.precision, options.hardware):
        if isinstance(argument, PathFlag):
            argv.append(f"{argument.flag}={{{argument.folder}}}/{argument.name}")
            if argument.folder == "prepared":
                prepared.append(argument.name)
        elif path := _users_path(argument):
            flag = argument.partition("=")[0]
            name = re.sub(r"[^\w-]", "_", flag)
            while name in files:  # A flag may be given twice.
                name += "+"
            files[name] = path
            argv.append(f"{_literal(flag)}={{files[{name}]}}")
        else:
            argv.append(_literal(argument))
    return VendorCall(
        VendorOptions(options.target, tuple(argv), version, sdk_root(settings)),
        export_files=(WEIGHTS_FILES,),
        prepared_files=tuple(prepared),
        files=files,
        resource="ai100_sdk",
    )


def _users_path(argument: str) -> Path | None:
    """Return the existing file or folder that a flag's value names. A number is never taken for one."""
    value = argument.partition("=")[2]
    if not value or re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return None
    # Unlike pathlib's, these two functions do not raise on an unknown user or on a very long value.
    path = os.path.expanduser(value)  # noqa: PTH111
    return Path(path).absolute() if os.path.exists(path) else None  # noqa: PTH110


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
