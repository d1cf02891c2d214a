"""Shares a program's layers out among its partitions, and finds how many devices it needs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.quantize.precision import Precision
from stages.lib.sizes import format_sizes
from stages.lib.targets.ai100.graph.forms import choose_forms
from stages.lib.targets.ai100.options import MAX_DEVICES, SLICES, Hardware
from stages.lib.targets.ai100.partitions import Partition
from stages.lib.targets.ai100.sizing.memory import GIB, partition_sizing, sizing
from stages.lib.targets.ai100.sizing.work import runs
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.sizing import Sizing

Options = CompileOptions[Hardware]
_HALVES = (Precision.FP16, Precision.BF16)


def fitted(facts: ModelFacts, options: Options) -> Hardware:
    """Return the hardware with its number of devices, and the layers of each partition, decided."""
    hardware = options.hardware
    if own := hardware.partition_file:
        if hardware.partitions > 1 and (named := own.partitions[-1].stop) != facts.layers:
            raise InputError(
                f"{own.path} has {named} layers, and the model has {facts.layers}. Give a file that was "
                "written for this model."
            )
        return hardware
    if hardware.partitions > facts.layers:
        raise InputError(
            f"hw.partitions is {hardware.partitions}. Give at most {facts.layers}, the model's layers."
        )
    if not hardware.chooses_devices:
        return _laid_out(facts, _on(facts, options, hardware.partitions, hardware.slices)).hardware
    # Where no number fits, `check_fit` says so, unless only the activations are too large.
    counts = _counts([hardware.partitions])
    return _fewest(facts, options, counts) or _laid_out(facts, _on(facts, options, *counts[-1])).hardware


def _counts(partitions: Iterable[int]) -> list[tuple[int, int]]:
    """Pair these numbers of partitions with the numbers of devices that each can have, the smallest first."""
    pairs = ((count, slices) for count in partitions for slices in SLICES if count * slices <= MAX_DEVICES)
    return sorted(pairs, key=lambda pair: pair[0] * pair[1])


def _fewest(facts: ModelFacts, options: Options, counts: Sequence[tuple[int, int]]) -> Hardware | None:
    tried = (_on(facts, options, partitions, slices) for partitions, slices in counts)
    # Sharing layers out is the slow part, so it is left out where even equal shares would not fit.
    likely = (_laid_out(facts, each) for each in tried if sizing(facts, each).holds_weights_and_state)
    return next((each.hardware for each in likely if sizing(facts, each).fits), None)


def _on(facts: ModelFacts, options: Options, partitions: int, slices: int) -> Options:
    """Return the options as they would be with so many partitions, each of so many devices."""
    hardware = replace(options.hardware, num_devices=partitions * slices, partitions=partitions, layout=())
    options = replace(options, hardware=hardware)
    return replace(options, forms=choose_forms(facts, options))


def _laid_out(facts: ModelFacts, options: Options) -> Options:
    if options.hardware.partitions == 1:
        return options
    return replace(options, hardware=replace(options.hardware, layout=_share_out(facts, options)))


def _share_out(facts: ModelFacts, options: Options) -> tuple[Partition, ...]:
    """Return the partitions whose slowest is the fastest, among those that fit the devices' memory.

    They are timed on a prefill chunk, if the program has one. If none fit, the fullest is the least full.
    """
    slices, run = options.hardware.slices, runs(facts, options)[0]
    layers = [Partition(index, index + 1, slices) for index in range(facts.layers)]
    sizes = [partition_sizing(facts, options, layer) for layer in layers]
    room = (options.hardware.device_memory_gib or math.inf) * GIB - max(s.activation_bytes for s in sizes)
    held = [0, *accumulate(size.weights_bytes + size.state_bytes for size in sizes)]
    elapsed = [0, *accumulate(run.of(layer).effort() for layer in layers)]

    @cache
    def best(start: int, count: int) -> tuple[tuple[float, float], tuple[int, ...]]:
        """Return the worst excess and time, and the ends, of so many partitions of the remaining layers."""
        if not count:
            return (0, 0), ()
        choices = []
        for stop in range(start + 1 if count > 1 else facts.layers, facts.layers - count + 2):
            own = max(held[stop] - held[start] - room, 0), elapsed[stop] - elapsed[start]
            worst, stops = best(stop, count - 1)
            choices.append((max(own, worst), (stop, *stops)))
        return min(choices)

    _, stops = best(0, options.hardware.partitions)
    return tuple(Partition(start, stop, slices) for start, stop in pairwise((0, *stops)))


def check_fit(facts: ModelFacts, options: Options) -> None:
    """Refuse a program whose weights and state alone exceed the devices' memory.

    Activations depend on the compiler's schedule, so they are never the reason for a refusal.
    """
    if (found := sizing(facts, options)).holds_weights_and_state:
        return
    hardware = options.hardware
    if options.decode_hardware and options.decode_hardware.slices == hardware.slices:
        options = replace(options, decode_hardware=None)  # Its devices change along with this program's.
    needed = _fewest(facts, options, _counts([hardware.partitions]))
    if needed is None and options.part.holds_sequences:
        most = min(MAX_DEVICES // SLICES[-1], facts.layers)  # More would add no device.
        needed = _fewest(facts, options, _counts(range(1, most + 1)))
    sizes = (sum(found.on_all_devices), *found.on_all_devices, found.weights_bytes + found.state_bytes)
    whole, weights, state, fullest, room = format_sizes(*sizes, found.capacity_bytes or 0)
    count = f"{needed.num_devices} devices" if needed else "more devices than one program can span"
    raise InputError(
        f"The {found.part} program needs {whole} ({weights} of {options.precision} "
        f"weights, {state} of state), with {fullest} on one "
        f"device, but {found.devices} x {room} is available. It takes {count}. "
        f"Try {', or '.join(_remedies(options, found, needed)) or 'a smaller model'}."
    )


def _remedies(options: Options, found: Sizing, needed: Hardware | None) -> list[str]:
    hardware, has_much_state = options.hardware, found.state_bytes > found.weights_bytes / 10
    devices = f"hw.num_devices={needed.num_devices}" if needed else ""
    if needed and needed.partitions != hardware.partitions:
        devices += f" hw.partitions={needed.partitions}"
    if needed and hardware.partition_file:
        devices = "a partition file with that many"
    has_copies = options.forms is not None and options.forms.context.kv_copies > 1
    remedies = {
        devices: needed is not None,
        "precision=mxfp6": options.shapes is not None and options.precision in _HALVES,
        "hw.mxint8_kv_cache=true": has_much_state and not hardware.mxint8_kv_cache,
        "hw.replicate_kv_heads=false": has_much_state and has_copies,
        "a smaller ctx_len or batch, such as ctx_len=auto": has_much_state,
    }
    return [remedy for remedy, helps in remedies.items() if helps]
