"""Chooses the devices that a compiled program runs on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stages.errors import InputError
from stages.lib.targets.ai100.device.sdk import DEFAULT_CHIP, Chip, Device
from stages.records import Record


@dataclass(frozen=True)
class Placement(Record):
    """Records the devices and cores that a program was compiled to occupy."""

    FILE = "devices.json"

    num_devices: int
    num_cores: int
    partitions: int = 1
    chip: Chip = DEFAULT_CHIP

    def __str__(self) -> str:
        return f"{self.num_devices} device{'s' * (self.num_devices > 1)} of {self.num_cores} cores"

    def choose(
        self, ready: Sequence[Device], named: Sequence[int], taken: Collection[int]
    ) -> tuple[int, ...]:
        """Return the first of the `named` devices, or else of the ready ones. Too few give none at all.

        Free devices come first. Then come those that our own programs have `taken`, with which this one can
        take turns, and last those that another process is using.
        """
        able = [device.id for device in ready if device.chip == self.chip and device.cores >= self.num_cores]
        if named and (len(named) < self.num_devices or not set(named) <= set(able)):
            raise InputError(
                f"hw.device_ids names {list(named)}, but the program needs {self}, and the ready devices "
                f"with that many cores are {able}. Name others, or change hw.num_devices or hw.num_cores."
            )
        busy = {device.id for device in ready if device.is_busy} - set(taken)
        ids = sorted(named or able, key=lambda number: (number in busy, number in taken))
        return tuple(ids[: self.num_devices]) if len(ids) >= self.num_devices else ()
