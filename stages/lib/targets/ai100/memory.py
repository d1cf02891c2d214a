"""Calculates what a program takes of each device's memory, and how many devices it needs."""

from dataclasses import replace

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts, image_grids
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.forms import choose_forms
from stages.lib.targets.ai100.options import MAX_DEVICES, Hardware
from stages.lib.targets.ai100.work import FP16_BYTES, Run, output_bytes, slot_bytes
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.sizing import Sizing

GIB = 2**30
DOCUMENTED_DEVICES = (1, 2, 4, 8, 16)


def sizing(facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing:
    """Size a program, taking its weights, state and activations to be sliced evenly over its devices."""
    sizes, shapes, hardware = facts.sizes, options.shapes, options.hardware
    runs: dict[str, Run] = {}
    if shapes is None:
        weights, state = float(sizes.vision_parameters * FP16_BYTES), 0.0
        activations = _tower_activation_bytes(facts, options)
    else:
        # The embedding is gathered from, so it stays fp16, and a tied output matrix is a second copy.
        in_layers = sizes.parameters - sizes.embedding * (1 if sizes.tied else 2)
        weights = in_layers * options.precision.bytes_per_weight
        weights += sizes.embedding * (FP16_BYTES + output_bytes(options.precision))
        state = slot_bytes(facts, options, shapes.ctx_len) * shapes.slots
        if options.part != "decode":
            rows = 1 if shapes.full_batch_size else shapes.batch_size
            runs["prefill"] = Run(facts, options, rows, shapes.prefill_seq_len)
        if options.part != "prefill":
            runs["decode"] = Run(facts, options, shapes.slots, 1)
        activations = max(run.activation_bytes() for run in runs.values())
    devices = hardware.num_devices
    found = Sizing(
        part=options.part,
        devices=devices,
        weights_bytes=round(weights / devices),
        state_bytes=round(state / devices),
        activation_bytes=round(activations / devices),
        capacity_bytes=round(hardware.device_memory_gib * GIB),
        prefill=runs["prefill"].work() if "prefill" in runs else None,
        decode=runs["decode"].work() if "decode" in runs else None,
    )
    return replace(found, notes=_notes(found, hardware))


def _tower_activation_bytes(facts: ModelFacts, options: CompileOptions[Hardware]) -> int:
    """Return the bytes of one layer's attention scores and weights, which outgrow all else in a tower."""
    assert facts.vision is not None
    patches = max(down * across for down, across in image_grids(options.image_sizes, facts.vision))
    return 2 * facts.layout.vision_heads * patches**2 * FP16_BYTES


def _notes(found: Sizing, hardware: Hardware) -> tuple[str, ...]:
    notes = []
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
        f"The {options.part} program needs {weights + state:.1f} GiB ({weights:.1f} of {options.precision} "
        f"weights, {state:.1f} of state), but {found.devices} x {options.hardware.device_memory_gib:g} GiB "
        f"is available. It takes {count}. Try {', or '.join(remedies) or 'a smaller model'}."
    )
