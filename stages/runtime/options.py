from dataclasses import dataclass

DEFAULT_SDK_ROOT = "/opt/qti-aic"


@dataclass(frozen=True)
class RunOptions:
    """Where a program runs. None of this changes what is built."""

    threads: int | None = None
    device_ids: tuple[int, ...] = ()
    sdk_root: str = DEFAULT_SDK_ROOT
    part_device_ids: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Programs that have cards of their own: `(("decode", (1,)),)`."""

    def devices(self, part: str) -> tuple[int, ...]:
        return dict(self.part_device_ids).get(part, self.device_ids)
