"""Describes the partitions of a pipeline, and reads them from a partition file of the user's own.

A partition is a run of layers with devices of its own. While one works on a chunk of a prompt, the one before
it can take the next chunk.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from stages.errors import InputError
from stages.lib.sizes import format_size
from stages.records import decode
from stages.unicode import decode_text

MAX_FILE_BYTES = 2**27
_LAYER_CALL = re.compile(r"layer\.([0-9]{1,6})(?:/|$)")
_EXAMPLE = "Start from the partitions.json that a build with hw.partitions=2 writes."


@dataclass(frozen=True)
class Partition:
    """Holds the layers from `start` up to `stop`, whose tensors are sliced over so many devices."""

    start: int
    stop: int
    devices: int


@dataclass(frozen=True)
class PartitionFile:
    """Describes a file that the compiler gets as it is. It counts in a key by its content alone."""

    path: str = field(compare=False)
    sha256: str
    partitions: tuple[Partition, ...] = field(compare=False)
    cores: frozenset[int] = field(compare=False)
    """The values of `numCores` in it."""

    def read(self) -> bytes:
        if hashlib.sha256(data := _read(self.path)).hexdigest() != self.sha256:
            raise InputError(f"{self.path} changed during the build. Build again once nothing writes to it.")
        return data


def open_partition_file(path: str) -> PartitionFile:
    return _parse(path := str(Path(path).absolute()), _read(path))


def _read(path: str) -> bytes:
    """Return the file as UTF-8 without a byte order mark, however an editor saved it."""
    if not Path(path).is_file() or Path(path).stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"hw.partition_file is {path}. Give a file of up to {format_size(MAX_FILE_BYTES)}.")
    return decode_text(Path(path).read_bytes(), path).encode()


@lru_cache(maxsize=4)
def _parse(path: str, data: bytes) -> PartitionFile:
    partitions: list[Partition] = []
    ids, cores = [], set()
    try:
        for entry in json.loads(data)["partitions"]:
            ids += [decode(int, device["deviceId"]) for device in entry["devices"]]
            cores |= {decode(int, device["numCores"]) for device in entry["devices"]}
            calls = filter(None, map(_LAYER_CALL.match, entry.get("nodeList", ())))
            start = partitions[-1].stop if partitions else 0
            stop = max([start, *(int(call[1]) + 1 for call in calls)])
            partitions.append(Partition(start, stop, len(entry["devices"])))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a partition file ({cause}). {_EXAMPLE}") from error
    if len(ids) < 2 or sorted(ids) != list(range(len(ids))) or not all(each.devices for each in partitions):
        raise InputError(
            f"{path} must number two or more devices from 0, each in one partition, and leave no partition "
            "without one. hw.device_ids says which cards those are."
        )
    if len(partitions) > 1 and not partitions[-1].stop:
        raise InputError(f"{path} names no node of a layer, so it was written for another graph. {_EXAMPLE}")
    return PartitionFile(path, hashlib.sha256(data).hexdigest(), tuple(partitions), frozenset(cores))
