"""Which devices a compiled program runs on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stages.errors import InputError
from stages.lib.targets.ai100.sdk import Device
from stages.records import Record


@dataclass(frozen=True)
class Placement(Record):
    """What a program was compiled to occupy."""

    FILE = "devices.json"

    num_devices: int
    num_cores: int

    def __str__(self) -> str:
        return f"{self.num_devices} device{'s' * (self.num_devices > 1)} of {self.num_cores} cores"

    def choose(
        self, ready: Sequence[Device], named: Sequence[int], taken: Collection[int]
    ) -> tuple[int, ...]:
        """The first of the `named` devices, else of those that are ready; none if too few will do.

        Devices that another of our programs has `taken` come last: sharing one means taking turns.
        """
        able = [device.id for device in ready if device.cores >= self.num_cores]
        if named and (len(named) < self.num_devices or not set(named) <= set(able)):
            raise InputError(
                f"hw.device_ids names {list(named)}, but the program needs {self}, and the ready devices "
                f"with that many cores are {able}. Name others, or change hw.num_devices or hw.num_cores."
            )
        ids = sorted(named or able, key=lambda number: number in taken)
        return tuple(ids[: self.num_devices]) if len(ids) >= self.num_devices else ()
