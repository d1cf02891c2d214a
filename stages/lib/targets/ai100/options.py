"""Declares and checks the settings under `hw` for Cloud AI 100."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Literal, cast, get_args

from stages.errors import InputError
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.device.sdk import DEFAULT_CHIP, DEFAULT_ROOT, Chip
from stages.lib.targets.ai100.partitions import Partition, PartitionFile, open_partition_file

ExpertChoice = Literal["auto", "gathered", "dense", "packed"]
SamplerChoice = Literal["host", "device", "guided"]
SLICES = (1, 2, 4, 8, 16)
"""The SDK's guide slices a program, or a partition of one, over these numbers of devices."""
MAX_DEVICES = 64
MIN_BLOCK, MAX_BLOCK = 16, 32768
"""These bound a block of attention. The sum of a longer block's softmax could overflow fp16."""
MAX_TOP_K = 2048
"""The sampler numbers its candidates in fp16, which holds no more whole numbers."""
AUTO: Final = "auto"

MANAGED_FLAGS = {
    "-m": "model",
    "-model": "model",
    "-aic-hw-version": "hw.chip",
    "-aic-binary-dir": "cache.dir",
    "-aic-num-cores": "hw.num_cores",
    "-mos": "hw.mos",
    "-aic-enable-depth-first": "hw.depth_first",
    "-sub-functions": "hw.sub_functions",
    "-convert-to-fp16": "precision",
    "-mxfp6-matmul": "precision",
    "-retained-state": "mode",
    "-node-precision-info": "hw.fp32_nodes",
    "-mdp-load-partition-config": "hw.num_devices, hw.partitions or hw.partition_file",
    "-custom-IO-list-file": "hw.mxint8_kv_cache",
    "-network-specialization-config": "batch_size, prefill_seq_len and ctx_len",
}
"""The build writes these flags itself. Each maps to the setting that decides it."""


@dataclass
class ProgramSettings:
    """Holds what one program does differently. None follows the setting of the same name under `hw`."""

    num_cores: int | None = None
    num_devices: int | Literal["auto"] | None = None
    partitions: int | None = None
    partition_file: str | None = None
    mos: int | None = None
    depth_first: bool | None = None
    sub_functions: bool | None = None
    experts: str | None = None
    fp32_nodes: list[str] | None = None
    extra_flags: list[str] | None = None
    device_ids: list[int] | None = None


@dataclass
class Settings:
    """These keys are for Qualcomm Cloud AI 100 and AI 200 cards.

    A card has one or more devices, and a device has cores. The first seven keys describe the card, and the
    presets set them. Null is a figure that is not published, which you may give yourself.
    """

    target: str = "ai100"
    """This names the kind of hardware, and each preset sets it.

    A target of your own is named by its importable module.
    """
    chip: Chip = DEFAULT_CHIP
    """Programs are compiled for this chip, and run only on it. Only `ai200` has `precision=bf16`."""
    devices_per_card: int | None = 1
    """One card has this many devices, from which `plan` counts the cards."""
    cores_per_device: int | None = 16
    """One device has this many cores."""
    device_memory_gib: float | None = 30
    """A program may fill this many GiB of one device.

    A model whose weights and state need more is refused before it is built. Lower it to leave a margin for
    `auto` sizes.
    """
    core_tflops: float | None = 7.8
    """This is one core's rate of fp16 arithmetic, from which `plan` calculates its ceilings on speed."""
    device_gb_per_s: float | None = 137
    """One device reads its memory at this many GB a second, which is the other limit in those ceilings."""
    num_cores: int = 16
    """A program uses this many cores of each device, up to `hw.cores_per_device`."""
    num_devices: int | Literal["auto"] = 1
    """A program is spread over this many devices.

    Within one partition, each tensor is sliced over at most 16, and the SDK's guide offers 1, 2, 4, 8 or 16.
    A program may have 64 in all. `auto` takes the fewest whose memory holds it.
    """
    partitions: int = 1
    """The layers are cut into this many partitions, which form a pipeline.

    They share `hw.num_devices` equally. A pipeline speeds up prefill and not decode, so give it to
    `hw.prefill` alone, unless the model needs it to fit.
    """
    partition_file: str | None = None
    """The compiler gets this partition file of your own, in place of the one that the build writes.

    It sets the devices and the partitions, which may then be unequal.
    """
    mos: int | None = None
    """This many cores share one weight, up to `hw.num_cores`. Null leaves it to the compiler."""
    depth_first: bool | None = None
    """This says whether the compiler schedules the graph depth-first.

    Null is true, except for a program that only prefills, or with `-ols` among `hw.extra_flags`.
    """
    sub_functions: bool = False
    """True compiles each kind of layer once, where false inlines every layer."""
    experts: str = field(default=AUTO, metadata={"choices": get_args(ExpertChoice)})
    """This is the form in which a mixture's experts are computed.

    `gathered` fetches an expert's weights for each token that chose it, `dense` runs every expert on every
    token, and `packed` sorts the tokens by expert. `auto` takes, for each program, the form that does the
    least work at its shapes.
    """
    sampler: SamplerChoice = "host"
    """This says where each token is drawn.

    `device` draws it on the card, so the logits need not cross the bus. `guided` also applies grammars and
    banned tokens there. Only `host` goes with speculative decoding, or with vLLM.
    """
    max_top_k: int = 512
    """The card's sampler takes a `top_k` of up to this, which may be 2048 at most.

    The host draws the tokens of a request with a larger one.
    """
    vision_size: int | None = None
    """The language program holds the features of this many image tokens.

    Null is those of the largest image. Only a client that sends the features of several images or frames at
    once, as QEfficient's and vLLM do, needs more.
    """
    mxint8_kv_cache: bool = False
    """True keeps attention's keys and values in MXINT8, which about halves their memory.

    Recurrent state stays in 16 bits.
    """
    attention_block_size: int | None = None
    """Attention reads the cache in blocks of this many positions, from 16 to 32,768.

    0 reads it whole. Null chooses blocks that fit a core's memory where `ctx_len` is above 4096.
    """
    head_block_size: int | None = None
    """Attention scores at most this many query heads at once. Null takes them all.

    Fewer make a block smaller, for a context so long that blocks of positions alone do not fit a core.
    """
    retain_full_kv: bool = False
    """True keeps every token in the layers that attend only to a sliding window.

    That takes more memory, and lets a sequence be rewound to any point.
    """
    replicate_kv_heads: bool = True
    """True copies the heads of keys and values where the devices outnumber them.

    Each device then keeps its own, and the cache grows by that factor.
    """
    state_tag: str | None = None
    """This suffix, of letters and digits, is added to the names of the state's ports.

    Disaggregated serving in vLLM needs `vllmKvCache`.
    """
    fp32_nodes: list[str] = field(default_factory=list)
    """These nodes compute in fp32, which cures an overflow of fp16.

    Each is named by its first output in `program.onnx`. `auto` finds them by running the graph, and
    `[auto,NAME]` adds your own to those.
    """
    extra_flags: list[str] = field(default_factory=list)
    """These flags are passed to the compiler as they are, as in `"hw.extra_flags=['-ols=2']"`.

    One that the build sets itself is refused. A file or folder that a flag names counts in the cache's key by
    its content.
    """
    device_ids: list[int] = field(default_factory=list)
    """A program runs on the devices with these QIDs, as `qaic-util -q` lists them.

    It applies at run time. With none, free devices are taken first.
    """
    state_memory: str | None = None
    """State that waits on the host, such as that of kept prefixes, may take at most this much memory.

    Give a size such as `2GB`. It applies at run time. Null is half of what the weights leave of the machine's
    memory, or of its container's.
    """
    sdk: str = field(default=AUTO, metadata={"choices": (AUTO, "required")})
    """This says what a build does on a machine without Qualcomm's SDK.

    `auto` writes the compiler's inputs and a script, but no compiled program (QPC). `required` fails at once.
    """
    sdk_root: str = DEFAULT_ROOT
    """The SDK is looked for in this folder."""
    sdk_version: str | None = None
    """This names the version of the SDK that compiles the programs.

    Null is the installed one. On a machine without the SDK, name one to take from the cache a QPC that
    another machine built.
    """
    prefill: ProgramSettings = field(default_factory=ProgramSettings)
    """With `mode=disaggregated`, these keys say what the program that reads prompts does differently."""
    decode: ProgramSettings = field(default_factory=ProgramSettings)
    """With `mode=disaggregated`, these keys say what the program that writes answers does differently."""
    head: ProgramSettings = field(default_factory=ProgramSettings)
    """These keys say what the draft head of `speculation.method=mtp` does differently.

    By default it takes the cores that the model leaves. It can have no partitions.
    """
    vision: ProgramSettings = field(default_factory=ProgramSettings)
    """These keys say what the vision tower does differently. It can have no partitions."""


@dataclass(frozen=True)
class Hardware:
    """Describes the card and the compiler's options for one program."""

    chip: Chip = DEFAULT_CHIP
    num_cores: int = 16
    num_devices: int = 1
    """The devices of all partitions together."""
    partitions: int = 1
    layout: tuple[Partition, ...] = ()
    """The partitions, if there are several. Unless a file gives them, they wait for the model to be known."""
    partition_file: PartitionFile | None = None
    mos: int | None = None
    depth_first: bool = False
    sub_functions: bool = False
    experts: ExpertChoice = "auto"
    sampler: SamplerChoice = "host"
    max_top_k: int = 512
    mxint8_kv_cache: bool = False
    fp32_nodes: tuple[str, ...] = ()
    finds_fp32_nodes: bool = False
    """Whether further nodes for `fp32_nodes` are found by running the graph."""
    extra_flags: tuple[str, ...] = ()
    attention_block_size: int | None = field(default=None, compare=False)
    """This and the next five count in a program's key through the forms that they lead to."""
    head_block_size: int | None = field(default=None, compare=False)
    vision_size: int | None = field(default=None, compare=False)
    retain_full_kv: bool = field(default=False, compare=False)
    replicate_kv_heads: bool = field(default=True, compare=False)
    state_tag: str | None = field(default=None, compare=False)
    devices_per_card: int | None = field(default=1, compare=False)
    """This and the next four describe the card. None is a figure that its maker has not published."""
    cores_per_device: int | None = field(default=16, compare=False)
    device_memory_gib: float | None = field(default=30, compare=False)
    core_tflops: float | None = field(default=7.8, compare=False)
    device_gb_per_s: float | None = field(default=137, compare=False)
    chooses_devices: bool = field(default=False, compare=False)
    """Whether `num_devices` is to be the fewest that fit. It is the least until the model is known."""

    @property
    def slices(self) -> int:
        """The devices that a tensor is sliced over, which are those of one partition."""
        return self.num_devices // self.partitions

    @property
    def of_one_partition(self) -> "Hardware":
        return replace(self, num_devices=self.slices, partitions=1, layout=(), partition_file=None)

    @property
    def has_rates(self) -> bool:
        return bool(self.core_tflops and self.device_gb_per_s)

    @property
    def has_fp32_nodes(self) -> bool:
        return bool(self.fp32_nodes) or self.finds_fp32_nodes


def hardware(settings: Settings, part: Part) -> Hardware:
    """Check and return the settings that are compiled into one program."""
    if part.is_draft_head:
        # It takes the cores that the model leaves. An overflow in it can only make a guess wrong.
        taken = settings.decode.num_cores or settings.num_cores
        left = (settings.cores_per_device or taken) - taken
        settings = replace(settings, num_cores=left or settings.num_cores, mos=None, fp32_nodes=[])
    elif part.prefills and part.decodes:
        _refuse_split_settings(settings)
    if not part.graph.keeps_state:
        settings = replace(settings, mxint8_kv_cache=False)
    if part.graph.is_tower:  # The language half's node names mean nothing in its graph.
        settings = replace(settings, fp32_nodes=[AUTO] * (AUTO in settings.fp32_nodes))
    elif AUTO in settings.fp32_nodes and not (part.graph.keeps_state or part.graph.packs_texts):
        raise InputError(f"hw.fp32_nodes=auto cannot run the {part.name} program. Name the nodes instead.")
    if part.guesses and settings.sampler != "host":
        raise InputError(
            f"hw.sampler={settings.sampler} cannot be combined with speculative decoding, which checks its "
            "guesses on the host. Leave one of them out."
        )
    own = _sections(settings).get(part.name, {})
    if not part.holds_sequences:
        settings = _without_partitions(settings, part, own)
    settings = replace(settings, **own)
    samples = part.decodes and part.holds_sequences
    chosen = Hardware(
        chip=settings.chip,
        num_cores=settings.num_cores,
        num_devices=settings.partitions if settings.num_devices == AUTO else settings.num_devices,
        partitions=settings.partitions,
        chooses_devices=settings.num_devices == AUTO,
        mos=settings.mos,
        depth_first=_is_depth_first(settings, part),
        sub_functions=settings.sub_functions,
        experts=cast(ExpertChoice, settings.experts.strip().lower()),
        sampler=settings.sampler if samples else "host",
        max_top_k=settings.max_top_k if samples else Hardware.max_top_k,
        mxint8_kv_cache=settings.mxint8_kv_cache,
        fp32_nodes=tuple(sorted(set(settings.fp32_nodes) - {AUTO})),
        finds_fp32_nodes=AUTO in settings.fp32_nodes,
        extra_flags=tuple(settings.extra_flags),
        attention_block_size=settings.attention_block_size,
        head_block_size=settings.head_block_size,
        vision_size=settings.vision_size,
        retain_full_kv=settings.retain_full_kv,
        replicate_kv_heads=settings.replicate_kv_heads,
        state_tag=settings.state_tag,
        devices_per_card=settings.devices_per_card,
        cores_per_device=settings.cores_per_device,
        device_memory_gib=settings.device_memory_gib,
        core_tflops=settings.core_tflops,
        device_gb_per_s=settings.device_gb_per_s,
    )
    if settings.partition_file:
        chosen = _with_file(chosen, open_partition_file(os.path.expanduser(settings.partition_file)))  # noqa: PTH111
    _check(chosen, {name: f"hw.{part.name}.{name}" if name in own else f"hw.{name}" for name in vars(chosen)})
    return chosen


def _without_partitions(settings: Settings, part: Part, own: Mapping[str, Any]) -> Settings:
    """A tower or a draft head beside a pipeline takes as many devices as one partition has."""
    is_alone = not part.graph.is_tower and not part.graph.keeps_state
    given = vars(settings) if is_alone else own
    if given.get("partitions", 1) != 1 or given.get("partition_file"):
        raise InputError(
            f"The {part.name} program cannot have partitions, which only a model that generates can. "
            "Remove partitions and partition_file from its settings."
        )
    devices = settings.num_devices
    if devices != AUTO:
        devices = max(devices // max(settings.partitions, 1), min(devices, 1))
    return replace(settings, num_devices=devices, partitions=1, partition_file=None)


def _with_file(chosen: Hardware, file: PartitionFile) -> Hardware:
    """Return the hardware with the devices and partitions of the user's file."""
    if file.cores != {chosen.num_cores}:
        raise InputError(
            f"{file.path} has numCores {', '.join(map(str, sorted(file.cores)))}, and hw.num_cores is "
            f"{chosen.num_cores}. Give them all one value."
        )
    return replace(
        chosen,
        num_devices=sum(partition.devices for partition in file.partitions),
        chooses_devices=False,
        partitions=len(file.partitions),
        layout=file.partitions if file.partitions[1:] else (),
        partition_file=file,
    )


def _is_depth_first(settings: Settings, part: Part) -> bool:
    """By default, schedule depth-first where the vendor's own builds do, unless that would cancel `-ols`."""
    if settings.depth_first is not None:
        return settings.depth_first
    only_prefills = part.prefills and not part.decodes
    return not only_prefills and not any(flag.lstrip("-").startswith("ols=") for flag in settings.extra_flags)


def _sections(settings: Settings) -> dict[str, dict[str, Any]]:
    """Return what each section such as `hw.prefill` sets, by the name of the part that it is for."""
    sections = {part: own for part, own in vars(settings).items() if isinstance(own, ProgramSettings)}
    return {part: {key: x for key, x in vars(own).items() if x is not None} for part, own in sections.items()}


def _refuse_split_settings(settings: Settings) -> None:
    for section, own in (("hw.prefill", settings.prefill), ("hw.decode", settings.decode)):
        for name in (name for name, value in vars(own).items() if value is not None):
            raise InputError(
                f"{section}.{name} is set, but one program does both prefill and decode. "
                f"Add mode=disaggregated, or set hw.{name}."
            )


def sdk_root(settings: Settings) -> str:
    return str(Path(settings.sdk_root).expanduser().absolute())


def sdk_version(settings: Settings) -> str | None:
    """Return the version of the SDK that compiles the programs, or None if there is none."""
    if settings.sdk not in ("auto", "required"):
        raise InputError(f"hw.sdk is {settings.sdk!r}. Give auto or required.")
    root = sdk_root(settings)
    version = settings.sdk_version or sdk.compiler_version(root)
    if version is None and settings.sdk == "required":
        raise InputError(
            f"hw.sdk=required, but {sdk.missing_compiler(root)}. "
            "Install the Cloud AI Apps SDK, or name its folder with hw.sdk_root."
        )
    return version


def _check(hardware: Hardware, keys: Mapping[str, str]) -> None:
    limits = {
        "devices_per_card": (hardware.devices_per_card, MAX_DEVICES, "the devices that one card has"),
        "num_cores": (hardware.num_cores, hardware.cores_per_device, "the cores of one device of this card"),
        "partitions": (hardware.partitions, MAX_DEVICES, "the most devices that one program can span"),
        "num_devices": (
            hardware.num_devices,
            min(SLICES[-1] * hardware.partitions, MAX_DEVICES),
            f"since each of hw.partitions is sliced over at most {SLICES[-1]}, and all have {MAX_DEVICES}",
        ),
        "mos": (hardware.mos, hardware.num_cores, "the program's cores"),
        "max_top_k": (hardware.max_top_k, MAX_TOP_K, "the candidates that the sampler can number"),
        "head_block_size": (hardware.head_block_size, None, ""),
        "vision_size": (hardware.vision_size, None, ""),
    }
    for name, (value, most, reason) in limits.items():
        if value is not None and not 1 <= value <= (most or math.inf):
            allowed = f"1 to {most}, {reason}" if most else "1 or more"
            raise InputError(f"{keys[name]} is {value}. Give {allowed}.")
    if hardware.num_devices % hardware.partitions and not hardware.partition_file:
        raise InputError(
            f"{keys['partitions']} is {hardware.partitions}, and {keys['num_devices']} is "
            f"{hardware.num_devices}. The partitions share the devices equally, so give a multiple, or auto."
        )
    for name in ("device_memory_gib", "core_tflops", "device_gb_per_s"):
        if (figure := getattr(hardware, name)) is not None and not 0 < figure < math.inf:
            raise InputError(f"hw.{name} is {figure}. Give a number above 0.")
    if hardware.chooses_devices and hardware.device_memory_gib is None:
        raise InputError(
            f"{keys['num_devices']}=auto needs the memory of a device. Give hw.device_memory_gib, or a count."
        )
    if hardware.experts not in get_args(ExpertChoice):
        raise InputError(f"{keys['experts']} is {hardware.experts!r}. Give auto, gathered, dense or packed.")
    if (block := hardware.attention_block_size) and not MIN_BLOCK <= block <= MAX_BLOCK:
        raise InputError(
            f"hw.attention_block_size is {block}. Give {MIN_BLOCK} to {MAX_BLOCK} positions, "
            "or 0 to read the cache whole."
        )
    if (tag := hardware.state_tag) is not None and not (tag.isascii() and tag.isalnum()):
        raise InputError(f"hw.state_tag is {tag!r}. Give letters and digits only, such as vllmKvCache.")
    for flag in hardware.extra_flags:
        name = flag.partition("=")[0]
        if not name.startswith("-") or " " in name or not flag.isprintable():
            raise InputError(
                f"{keys['extra_flags']} has {flag!r}. Write each flag as one item, with a dash and "
                f"=value: \"{keys['extra_flags']}=['-ols=2','-user-tiled']\""
            )
        if setting := MANAGED_FLAGS.get("-" + name.lstrip("-")):
            raise InputError(f"{keys['extra_flags']} has {name}, which the build sets. Use {setting}.")


def check_precision(hardware: Hardware, precision: Precision) -> None:
    if precision is Precision.BF16 and hardware.has_fp32_nodes:
        raise InputError(
            "hw.fp32_nodes is for values that overflow fp16, and bf16 has the range of float32. Remove it, "
            "or give precision=fp16."
        )


def run_options(settings: Settings) -> RunOptions:
    own = {part: given.get("device_ids") for part, given in _sections(settings).items()}
    return RunOptions(
        device_ids=_device_ids(settings.device_ids, "hw.device_ids"),
        sdk_root=sdk_root(settings),
        state_memory=settings.state_memory,
        part_device_ids=tuple(
            (part, _device_ids(ids, f"hw.{part}.device_ids")) for part, ids in own.items() if ids
        ),
    )


def _device_ids(ids: list[int], key: str) -> tuple[int, ...]:
    if len(set(ids)) != len(ids) or any(number < 0 for number in ids):
        raise InputError(f"{key} is {list(ids)}. Give different QIDs, as `qaic-util -q` lists them.")
    return tuple(ids)


def card(settings: Settings, programs: Sequence[Hardware]) -> str | None:
    """Describe the cards here and their driver, or return None if they cannot run the programs."""
    root = sdk_root(settings)
    if not (settings.sdk_version or sdk.find_compiler(root)):
        return None
    if not (devices := sdk.ready_devices(root, settings.chip)):
        return None
    for own in programs:
        if not Placement(own.num_devices, own.num_cores, chip=own.chip).choose(devices, (), ()):
            return None
    cores = "+".join(str(device.cores) for device in devices)
    return (
        f"{sdk.CHIP_NAMES[settings.chip]} with {cores} cores, driver {sdk.driver_version(root) or 'unknown'}"
    )
