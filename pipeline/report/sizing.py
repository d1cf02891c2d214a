"""These are the rows in which `plan` and the reports give what a target calculates of a program."""

from collections.abc import Iterator, Sequence

from pipeline.units import figure
from stages.lib.sizes import format_size, format_sizes
from stages.lib.targets.sizing import PartitionSizing, Sizing

MEMORY_COLUMNS = ["Program", "Devices", "Weights", "State", "Activations", "Together", "Room"]
WORK_COLUMNS = ["Run", "Tokens", "GFLOP", "Read", "Ceiling, tokens/s"]
UNKNOWN = "unknown"
"""It stands for what follows from a figure of the card that nobody has given."""


def memory_rows(sizing: Sizing) -> Iterator[list[str]]:
    """Yield a row for the program, or one for each of its partitions."""
    names = [f"{sizing.part}, {_layers(partition)}" for partition in sizing.partitions] or [sizing.part]
    shares: Sequence[Sizing | PartitionSizing] = sizing.partitions or [sizing]
    for name, share in zip(names, shares, strict=True):
        sizes = (share.weights_bytes, share.state_bytes, share.activation_bytes, share.total_bytes)
        *cells, room = format_sizes(*sizes, sizing.capacity_bytes or 0)
        yield [name, str(share.devices), *cells, room if sizing.capacity_bytes else UNKNOWN]


def _layers(partition: PartitionSizing) -> str:
    first, count = partition.first_layer, partition.layers
    return (
        f"layers {first} to {first + count - 1}" if count > 1 else f"layer {first}" if count else "no layer"
    )


def work_rows(sizing: Sizing) -> Iterator[list[str]]:
    check = sizing.guessing.check if sizing.guessing else None
    runs = {"prefill chunk": sizing.prefill, "decode step": sizing.decode, "step with guesses": check}
    for name, work in runs.items():
        if work:
            ceilings = work.max_tokens_per_s_at_full_context, work.max_tokens_per_s
            ends = dict.fromkeys(figure(each) if each else UNKNOWN for each in ceilings)
            yield [
                name,
                str(work.tokens),
                figure(work.flops / 1e9),
                format_size(work.bytes_read, sizing.capacity_bytes or 0),
                " to ".join(ends),
            ]
