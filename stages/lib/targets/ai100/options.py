"""Settings under `hw` for Cloud AI 100."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.quantize.precision import PRECISIONS
from stages.lib.runtime.options import DEFAULT_SDK_ROOT, RunOptions
from stages.lib.targets import Target
from stages.lib.targets.ai100 import sdk
from stages.lib.targets.ai100.placement import Placement
from stages.lib.targets.compile_options import CompileOptions

TARGET = Target(precisions=("fp16", "mxfp6"), static_shapes=True)
PARTS = ("prefill", "decode", "vision")
MAX_DEVICES = 16
GIB = 2**30
FP16_BYTES = 2
MXINT8_BYTES = 33 / 32

MANAGED_FLAGS = {
    "-m": "model",
    "-model": "model",
    "-aic-hw-version": "hw",
    "-aic-binary-dir": "cache.dir",
    "-aic-num-cores": "hw.num_cores",
    "-mos": "hw.mos",
    "-aic-enable-depth-first": "hw.depth_first",
    "-sub-functions": "hw.sub_functions",
    "-convert-to-fp16": "precision",
    "-mxfp6-matmul": "precision",
    "-retained-state": "mode",
    "-node-precision-info": "hw.fp32_nodes",
    "-mdp-load-partition-config": "hw.num_devices",
    "-custom-IO-list-file": "hw.mxint8_kv_cache",
    "-network-specialization-config": "batch_size, prefill_seq_len and ctx_len",
}
"""Flags that the build writes itself, and the setting that decides each."""


@dataclass
class ProgramSettings:
    """What one program may do differently. None follows the setting of the same name under `hw`."""

    num_cores: int | None = None
    num_devices: int | None = None
    mos: int | None = None
    depth_first: bool | None = None
    sub_functions: bool | None = None
    fp32_nodes: list[str] | None = None
    extra_flags: list[str] | None = None
    device_ids: list[int] | None = None


@dataclass
class Settings:
    """The schema of the `hw` node. conf/hw/ai100.yaml explains each key."""

    target: str = "ai100"
    cores_per_device: int = 16
    device_memory_gib: float = 30
    num_cores: int = 16
    num_devices: int = 1
    mos: int | None = None
    depth_first: bool = False
    sub_functions: bool = False
    mxint8_kv_cache: bool = False
    fp32_nodes: list[str] = field(default_factory=list)
    extra_flags: list[str] = field(default_factory=list)
    device_ids: list[int] = field(default_factory=list)
    sdk: str = "auto"
    sdk_root: str = DEFAULT_SDK_ROOT
    sdk_version: str | None = None
    prefill: ProgramSettings = field(default_factory=ProgramSettings)
    decode: ProgramSettings = field(default_factory=ProgramSettings)
    vision: ProgramSettings = field(default_factory=ProgramSettings)


@dataclass(frozen=True)
class Hardware:
    """The card and the compiler's options, for one program."""

    num_cores: int = 16
    num_devices: int = 1
    mos: int | None = None
    depth_first: bool = False
    sub_functions: bool = False
    mxint8_kv_cache: bool = False
    fp32_nodes: tuple[str, ...] = ()
    extra_flags: tuple[str, ...] = ()
    sdk_version: str | None = None
    """None when there is no SDK: the compiler's inputs are written, and no QPC."""
    sdk_root: str = field(default=DEFAULT_SDK_ROOT, compare=False)
    cores_per_device: int = field(default=16, compare=False)
    device_memory_gib: float = field(default=30, compare=False)


def resolve(hw: Mapping[str, Any], part: str) -> Hardware:
    """The checked options of one program, with the version of the SDK that compiles it."""
    settings = asdict(Settings()) | dict(hw)
    if part == "lang":
        _refuse_split_settings(settings)
    if part == "vision":
        # The tower has no cache, and the language half's node names mean nothing in its graph.
        settings |= {"mxint8_kv_cache": False, "fp32_nodes": []}
    own = _own_settings(settings, part)
    settings |= own
    hardware = Hardware(
        num_cores=settings["num_cores"],
        num_devices=settings["num_devices"],
        mos=settings["mos"],
        depth_first=settings["depth_first"],
        sub_functions=settings["sub_functions"],
        mxint8_kv_cache=settings["mxint8_kv_cache"],
        fp32_nodes=tuple(sorted(set(settings["fp32_nodes"]))),
        extra_flags=tuple(settings["extra_flags"]),
        sdk_version=_sdk_version(settings),
        sdk_root=run_options(hw).sdk_root,
        cores_per_device=settings["cores_per_device"],
        device_memory_gib=settings["device_memory_gib"],
    )
    _check(hardware, {name: f"hw.{part}.{name}" if name in own else f"hw.{name}" for name in settings})
    return hardware


def _own_settings(hw: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {name: value for name, value in (hw.get(part) or {}).items() if value is not None}


def _refuse_split_settings(hw: Mapping[str, Any]) -> None:
    for part in ("prefill", "decode"):
        for name in _own_settings(hw, part):
            raise InputError(
                f"hw.{part}.{name} is set, but one program does both prefill and decode. "
                f"Add mode=disaggregated, or set hw.{name}."
            )


def _sdk_version(settings: Mapping[str, Any]) -> str | None:
    if settings["sdk"] not in ("auto", "required"):
        raise InputError(f"hw.sdk is {settings['sdk']!r}. Give auto or required.")
    root = run_options(settings).sdk_root
    version = settings["sdk_version"] or sdk.compiler_version(root)
    if version is None and settings["sdk"] == "required":
        raise InputError(
            f"hw.sdk=required, but {sdk.missing_compiler(root)}. "
            "Install the Cloud AI Apps SDK, or name its folder with hw.sdk_root."
        )
    return version


def _check(hardware: Hardware, keys: Mapping[str, str]) -> None:
    limits = {
        "num_cores": (hardware.cores_per_device, "the cores of one device of this card"),
        "num_devices": (MAX_DEVICES, "the most that one program can be sliced over"),
        "mos": (hardware.num_cores, "the program's cores"),
    }
    for name, (most, reason) in limits.items():
        value = getattr(hardware, name)
        if value is not None and not 1 <= value <= most:
            raise InputError(f"{keys[name]} is {value}. Give 1 to {most}, {reason}.")
    if not 0 < hardware.device_memory_gib < math.inf:
        raise InputError(f"hw.device_memory_gib is {hardware.device_memory_gib}. Give a size above 0.")
    for flag in hardware.extra_flags:
        name = flag.partition("=")[0]
        if not name.startswith("-") or " " in name or not flag.isprintable():
            raise InputError(
                f"{keys['extra_flags']} has {flag!r}. Write each flag as one item, with a dash and "
                f"=value: \"{keys['extra_flags']}=['-ols=2','-user-tiled']\""
            )
        if setting := MANAGED_FLAGS.get("-" + name.lstrip("-")):
            raise InputError(f"{keys['extra_flags']} has {name}, which the build sets. Use {setting}.")


def run_options(hw: Mapping[str, Any]) -> RunOptions:
    own = {part: _own_settings(hw, part).get("device_ids") for part in PARTS}
    return RunOptions(
        device_ids=_device_ids(hw.get("device_ids", ()), "hw.device_ids"),
        sdk_root=str(Path(hw.get("sdk_root", DEFAULT_SDK_ROOT)).expanduser().absolute()),
        part_device_ids=tuple(
            (part, _device_ids(ids, f"hw.{part}.device_ids")) for part, ids in own.items() if ids
        ),
    )


def _device_ids(ids: list[int], key: str) -> tuple[int, ...]:
    if len(set(ids)) != len(ids) or any(number < 0 for number in ids):
        raise InputError(f"{key} is {list(ids)}. Give different QIDs, as `qaic-util -q` lists them.")
    return tuple(ids)


def card(hw: Mapping[str, Any]) -> str | None:
    """The cards that would run the compiled programs here, and their driver. None if they would not do."""
    root = run_options(hw).sdk_root
    if not (hw.get("sdk_version") or sdk.find_compiler(root)) or not (devices := sdk.ready_devices(root)):
        return None
    for part in PARTS:
        own = asdict(Settings()) | dict(hw) | _own_settings(hw, part)
        if not Placement(own["num_devices"], own["num_cores"]).choose(devices, (), ()):
            return None
    cores = "+".join(str(device.cores) for device in devices)
    return f"Cloud AI 100 with {cores} cores, driver {sdk.driver_version(root) or 'unknown'}"


def device_bytes(facts: ModelFacts, options: CompileOptions) -> tuple[int, int]:
    """What a program's weights and its state take on the devices, activations aside."""
    sizes, shapes = facts.sizes, options.shapes
    if shapes is None:
        return sizes.vision_parameters * FP16_BYTES, 0
    # The embedding is gathered from, so it stays fp16, and a tied output matrix is a second copy.
    multiplied = sizes.parameters - (0 if sizes.tied else sizes.embedding)
    weights = multiplied * PRECISIONS[options.precision].bytes_per_weight + sizes.embedding * FP16_BYTES
    cache_bytes = MXINT8_BYTES if options.hardware.mxint8_kv_cache else FP16_BYTES
    row = sizes.kv_per_token * shapes.ctx_len * cache_bytes + sizes.recurrent_state * FP16_BYTES
    return round(weights), round(row * shapes.slots)


def check_fit(facts: ModelFacts, options: CompileOptions) -> None:
    """Refuse a program whose weights and state alone exceed the devices' memory."""
    hardware: Hardware = options.hardware
    weights, state = (size / GIB for size in device_bytes(facts, options))
    needed = math.ceil((weights + state) / hardware.device_memory_gib)
    if needed <= hardware.num_devices:
        return
    remedies = [f"hw.num_devices={needed}"] if needed <= MAX_DEVICES else []
    if options.shapes is not None and options.precision != "mxfp6":
        remedies.append("precision=mxfp6")
    if state > weights / 10:
        remedies.append("a smaller ctx_len or batch")
    limit = f", and one program spans at most {MAX_DEVICES}" if needed > MAX_DEVICES else ""
    raise InputError(
        f"The {options.part} program needs {weights + state:.1f} GiB ({weights:.1f} of {options.precision} "
        f"weights, {state:.1f} of state), but {hardware.num_devices} x {hardware.device_memory_gib:g} GiB "
        f"is available. It takes {needed} devices{limit}. Try {', or '.join(remedies) or 'a smaller model'}."
    )
