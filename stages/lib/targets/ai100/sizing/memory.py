"""Calculates what a program takes of each device's memory, and how many devices it needs."""

from dataclasses import replace

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.graph.forms import choose_forms
from stages.lib.targets.ai100.options import MAX_DEVICES, Hardware
from stages.lib.targets.ai100.sizing.work import FP16_BYTES, Run, output_bytes, slot_bytes
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.sizing import Guessing, Sizing

GIB = 2**30
DOCUMENTED_DEVICES = (1, 2, 4, 8, 16)


def sizing(facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing:
    """Size a program, taking its weights, state and activations to be sliced evenly over its devices."""
    sizes, shapes, hardware = facts.sizes, options.shapes, options.hardware
    part, prefill, decode, guessing, state = options.part, None, None, None, 0.0
    if part.graph.is_tower:
        weights = float(sizes.vision_parameters * FP16_BYTES)
    else:
        # The embedding is gathered from, so it stays fp16, and a tied output matrix is a second copy.
        output = sizes.embedding if part.graph.keeps_state else 0
        in_layers = sizes.parameters - sizes.embedding - output * (not sizes.tied)
        weights = in_layers * options.precision.bytes_per_weight
        weights += sizes.embedding * FP16_BYTES + output * output_bytes(options.precision)
    if shapes is None:
        activations = _stateless_activation_bytes(facts, options)
    else:
        state = slot_bytes(facts, options, shapes.ctx_len) * shapes.slots
        rows = 1 if shapes.full_batch_size else shapes.batch_size
        prefill = Run(facts, options, rows, shapes.prefill_seq_len) if part.prefills else None
        decode = Run(facts, options, shapes.rows, 1) if part.decodes else None
        check = Run(facts, options, shapes.rows, 1 + part.guesses) if decode and part.guesses else None
        if decode and check and not part.is_draft_head:
            head = Run(facts.of_draft_head, options, shapes.rows, 1) if part.speculation == "mtp" else None
            guessing = Guessing.of(decode.work(), check.work(), head.work() if head else None)
        activations = max(run.activation_bytes() for run in (prefill, decode, check) if run)
    devices = hardware.num_devices
    found = Sizing(
        part=part.name,
        devices=devices,
        weights_bytes=round(weights / devices),
        state_bytes=round(state / devices),
        activation_bytes=round(activations / devices),
        capacity_bytes=round(hardware.device_memory_gib * GIB),
        prefill=prefill.work() if prefill else None,
        decode=decode.work() if decode else None,
        guessing=guessing,
    )
    return replace(found, notes=_notes(found, part, hardware))


def _stateless_activation_bytes(facts: ModelFacts, options: CompileOptions[Hardware]) -> int:
    """Return the bytes of one layer's attention scores and weights, which outgrow all else without state."""
    heads = facts.layout.vision_heads if options.part.graph.is_tower else facts.layout.heads
    return max(2 * heads * rows * length**2 * FP16_BYTES for rows, length in options.whole_inputs(facts))


def _notes(found: Sizing, part: Part, hardware: Hardware) -> tuple[str, ...]:
    notes = [found.guessing.note] if found.guessing else []
    if part.speculation == "mtp" and hardware.num_cores == hardware.cores_per_device:
        notes.append(
            "The model takes every core of its devices, so its draft head needs a further device. To run "
            f"both on the same ones, give a smaller hw.num_cores, such as {hardware.num_cores * 3 // 4}."
        )
    if hardware.chooses_devices and found.fits:
        notes.append(f"The {found.part} program takes hw.num_devices={found.devices}, the fewest that fit.")
    if found.devices not in DOCUMENTED_DEVICES:
        usual = min(count for count in DOCUMENTED_DEVICES if count > found.devices)
        notes.append(
            f"The SDK's guide slices a program over 2, 4, 8 or 16 devices. If the compiler refuses "
            f"{found.devices}, give hw.num_devices={usual}."
        )
    if not found.fits and _holds_weights_and_state(found):
        notes.append(
            f"With its activations, the {found.part} program is calculated to need "
            f"{found.total_bytes / GIB:.1f} GiB of each device's {hardware.device_memory_gib:g}, so it may "
            "not compile. Try hw.num_devices=auto, or a smaller prefill_seq_len."
        )
    return tuple(notes)


def _holds_weights_and_state(found: Sizing) -> bool:
    return found.weights_bytes + found.state_bytes <= found.capacity_bytes


def fewest_devices(facts: ModelFacts, options: CompileOptions[Hardware]) -> int | None:
    """Return the fewest devices that hold the program with its activations, or None if no number does."""
    for count in range(1, MAX_DEVICES + 1):
        tried = replace(options, hardware=replace(options.hardware, num_devices=count))
        if sizing(facts, replace(tried, forms=choose_forms(facts, tried))).fits:
            return count
    return None


def check_fit(facts: ModelFacts, options: CompileOptions[Hardware]) -> None:
    """Refuse a program whose weights and state alone exceed the devices' memory.

    Activations depend on the compiler's schedule, so they are never the reason for a refusal.
    """
    if _holds_weights_and_state(found := sizing(facts, options)):
        return
    weights, state = (size * found.devices / GIB for size in (found.weights_bytes, found.state_bytes))
    needed = fewest_devices(facts, options)
    remedies = [f"hw.num_devices={needed}"] if needed else []
    if options.shapes is not None and options.precision == Precision.FP16:
        remedies.append("precision=mxfp6")
    if state > weights / 10:
        remedies.append("a smaller ctx_len or batch")
    count = (
        f"{needed} devices" if needed else f"more than the {MAX_DEVICES} devices that one program can span"
    )
    raise InputError(
        f"The {found.part} program needs {weights + state:.1f} GiB ({weights:.1f} of {options.precision} "
        f"weights, {state:.1f} of state), but {found.devices} x {options.hardware.device_memory_gib:g} GiB "
        f"is available. It takes {count}. Try {', or '.join(remedies) or 'a smaller model'}."
    )
