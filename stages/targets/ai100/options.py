"""Settings under `hw` for Cloud AI 100."""

from dataclasses import dataclass, field

from stages.targets import Target

TARGET = Target(precisions=("fp16", "mxfp6"), static_shapes=True)


@dataclass(frozen=True)
class Hardware:
    """The card and the compiler's options, for one program."""

    num_cores: int = 16
    num_devices: int = 1
    mos: int | None = None
    depth_first: bool = False
    mxint8_kv_cache: bool = False
    fp32_nodes: tuple[str, ...] = ()
    extra_flags: tuple[str, ...] = ()
    sdk_version: str | None = None
    """None when there is no SDK: the compiler's inputs are written, and no QPC."""
    sdk_root: str = field(default="/opt/qti-aic", compare=False)
    cores_per_device: int = field(default=16, compare=False)
    device_memory_gib: float = field(default=30, compare=False)
