from dataclasses import dataclass


@dataclass(frozen=True)
class RunOptions:
    """Where a program runs. None of this changes what is built."""

    threads: int | None = None
    device_ids: tuple[int, ...] = ()
    sdk_root: str = "/opt/qti-aic"
