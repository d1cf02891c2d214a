"""These are the rows in which `plan` and the reports give what a target calculates of a program."""

from collections.abc import Iterator

from pipeline.units import figure
from stages.lib.sizes import format_size
from stages.lib.targets.sizing import Sizing

MEMORY_COLUMNS = ["Program", "Devices", "Weights", "State", "Activations", "Together", "Room"]
WORK_COLUMNS = ["Run", "Tokens", "GFLOP", "Read", "Ceiling, tokens/s"]


def memory_row(sizing: Sizing) -> list[str]:
    sizes = (sizing.weights_bytes, sizing.state_bytes, sizing.activation_bytes, sizing.total_bytes)
    return [sizing.part, str(sizing.devices), *map(format_size, (*sizes, sizing.capacity_bytes))]


def work_rows(sizing: Sizing) -> Iterator[list[str]]:
    check = sizing.guessing.check if sizing.guessing else None
    runs = {"prefill chunk": sizing.prefill, "decode step": sizing.decode, "step with guesses": check}
    for name, work in runs.items():
        if work:
            ends = dict.fromkeys(map(figure, (work.max_tokens_per_s_at_full_context, work.max_tokens_per_s)))
            yield [
                name,
                str(work.tokens),
                figure(work.flops / 1e9),
                format_size(work.bytes_read),
                " to ".join(ends),
            ]
