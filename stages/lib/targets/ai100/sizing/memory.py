"""Calculates what a program takes of each device's memory."""

from dataclasses import astuple, replace

from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.sizes import format_size
from stages.lib.targets.ai100.options import SLICES, Hardware
from stages.lib.targets.ai100.partitions import Partition
from stages.lib.targets.ai100.sizing.work import FP16_BYTES, Run, output_bytes, runs, slot_bytes
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.sizing import Guessing, PartitionSizing, Sizing

GIB = 2**30


def sizing(facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing:
    part, hardware = options.part, options.hardware
    partitions = tuple(partition_sizing(facts, options, partition) for partition in hardware.layout)
    fullest = max(
        partitions or [partition_sizing(facts, options)],
        key=lambda each: each.weights_bytes + each.state_bytes,
    )
    works = (run.work() for run in (runs(facts, options) if options.shapes else ()))
    prefill, decode, check = next(works) if part.prefills else None, next(works, None), next(works, None)
    guessing = None
    if decode and check and not part.is_draft_head:
        beside = replace(options, hardware=hardware.of_one_partition)
        head = Run(facts.of_draft_head, beside, decode.tokens, 1) if part.speculation == "mtp" else None
        guessing = Guessing.of(decode, check, head.work() if head else None)
    found = Sizing(
        part=part.name,
        devices=hardware.num_devices,
        weights_bytes=fullest.weights_bytes,
        state_bytes=fullest.state_bytes,
        activation_bytes=fullest.activation_bytes,
        capacity_bytes=round(hardware.device_memory_gib * GIB) if hardware.device_memory_gib else None,
        prefill=prefill,
        decode=decode,
        guessing=guessing,
        partitions=partitions,
        card_devices=hardware.devices_per_card,
    )
    return replace(found, notes=_notes(found, part, hardware))


def partition_sizing(
    facts: ModelFacts, options: CompileOptions[Hardware], partition: Partition | None = None
) -> PartitionSizing:
    """Size a partition, or else the whole program, as if all were sliced evenly over its devices."""
    start, stop, devices = (
        astuple(partition) if partition else (0, facts.layers, options.hardware.num_devices)
    )
    own = facts.of_layers(start, stop) if partition else facts
    sizes, shapes, graph = own.sizes, options.shapes, options.part.graph
    if graph.is_tower:
        weights = float(sizes.vision_parameters * FP16_BYTES)
    else:
        # The embedding is gathered from, so it stays fp16, and a tied output matrix is a second copy.
        output = sizes.embedding if graph.keeps_state else 0
        in_layers = sizes.parameters - sizes.embedding - output * (not sizes.tied)
        weights = in_layers * options.precision.bytes_per_weight
        weights += sizes.embedding * FP16_BYTES * (start == 0)
        weights += output * output_bytes(options.precision) * (stop == facts.layers)
    if shapes is None:
        state, activations = 0.0, _stateless_activation_bytes(facts, options)
    else:
        state = slot_bytes(own, options, shapes.ctx_len) * shapes.slots
        activations = max(
            (run.of(partition) if partition else run).activation_bytes() for run in runs(facts, options)
        )
    return PartitionSizing(
        start, stop - start, devices, *(round(size / devices) for size in (weights, state, activations))
    )


def _stateless_activation_bytes(facts: ModelFacts, options: CompileOptions[Hardware]) -> int:
    """Return the bytes of one layer's attention scores and weights, which outgrow all else without state."""
    heads = facts.layout.vision_heads if options.part.graph.is_tower else facts.layout.heads
    return max(2 * heads * rows * length**2 * FP16_BYTES for rows, length in options.whole_inputs(facts))


def _notes(found: Sizing, part: Part, hardware: Hardware) -> tuple[str, ...]:
    notes = [found.guessing.note] if found.guessing else []
    if hardware.device_memory_gib is None:
        notes.append("A device's memory is not known, so nothing checks the fit. Give hw.device_memory_gib.")
    if part.decodes and not hardware.has_rates:
        notes.append("For a ceiling on tokens/s, give the card's hw.core_tflops and hw.device_gb_per_s.")
    if part.speculation == "mtp" and hardware.num_cores == hardware.cores_per_device:
        notes.append(
            "The model takes every core of its devices, so its draft head needs a further device. To run "
            f"both on the same ones, give a smaller hw.num_cores, such as {hardware.num_cores * 3 // 4}."
        )
    if hardware.chooses_devices and found.fits:
        notes.append(f"The {found.part} program takes hw.num_devices={found.devices}, the fewest that fit.")
    if found.partitions:
        layers = ", ".join(str(partition.layers) for partition in found.partitions)
        notes.append(f"The {found.part} program is a pipeline whose partitions have {layers} layers.")
    if hardware.slices not in SLICES and not hardware.partition_file:
        usual = min(count for count in SLICES if count > hardware.slices) * hardware.partitions
        notes.append(
            f"The SDK's guide slices a program over 2, 4, 8 or 16 devices. If the compiler refuses "
            f"{hardware.slices}, give hw.num_devices={usual}."
        )
    if found.capacity_bytes and not found.fits and found.holds_weights_and_state:
        most = max([found.total_bytes, *(partition.total_bytes for partition in found.partitions)])
        notes.append(
            f"With its activations, the {found.part} program is calculated to need "
            f"{format_size(most)} of each device's {format_size(found.capacity_bytes, most)}, so it may "
            "not compile. Try hw.num_devices=auto, or a smaller prefill_seq_len."
        )
    return tuple(notes)
