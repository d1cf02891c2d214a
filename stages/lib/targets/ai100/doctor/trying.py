"""Compiles each sample program as a build would, and compares its results on a card with the host's."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.errors import BuildError, StageError
from stages.lib.ir.interface import Interface
from stages.lib.ir.layers import LAYERS
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.ports import describe
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.scheme_choice import SchemeChooser
from stages.lib.ir.scope import GraphOptions
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sampling.sampler import Sampler, Sampling
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Span, image_span
from stages.lib.runtime.vision.tower import encode_image
from stages.lib.targets import find_target
from stages.lib.targets.ai100.compiler import arguments, inputs
from stages.lib.targets.ai100.compiler.node_precision import write_fp32_nodes
from stages.lib.targets.ai100.compiler.running import compile_program
from stages.lib.targets.ai100.device.driver import LoadedProgram
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.device.sdk import Device
from stages.lib.targets.ai100.doctor import tiny_graphs
from stages.lib.targets.ai100.doctor.samples import SAMPLES, Sample
from stages.lib.targets.ai100.graph.dialect import DIALECT
from stages.lib.targets.ai100.graph.forms import choose_forms
from stages.lib.targets.ai100.options import Hardware, Settings, sdk_root
from stages.lib.targets.ai100.precision.values import node_name
from stages.lib.targets.ai100.prepare import write_checked_inputs
from stages.lib.targets.ai100.session import card_session
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.shared.host import HostSession
from stages.lib.targets.specializations import specializations
from stages.progress import Progress

_PROMPT, _STEPS = 150, 4
"""The prompt crosses a chunk, a block of attention, a context length and the window, and ends in padding."""


def try_forms(settings: Settings, scratch: Path, devices: Sequence[Device]) -> Iterator[Check]:
    """Yield a check for each sample. If the first fails, so would all the others, and they are not tried."""
    cores = min([settings.num_cores, *(device.cores for device in devices)])
    if settings.device_ids:
        devices = [device for device in devices if device.id in settings.device_ids]
    offered = find_target(settings.target).precisions_for(settings)
    for number, sample in enumerate(sample for sample in SAMPLES if sample.precision in offered):
        own = replace(sample, hardware=replace(sample.hardware, chip=settings.chip, num_cores=cores))
        yield (check := _try(own, settings, scratch / f"sample{number}" / "program", devices))
        if check.status == "failed" and not number:
            return


def _try(sample: Sample, settings: Settings, folder: Path, devices: Sequence[Device]) -> Check:
    name = f"Form: {sample.form}"

    def failure(finding: str, log: str | None = None) -> Check:
        remedy = f"Avoid it with {sample.avoided_by}." if sample.avoided_by else "No option avoids it."
        return Check(name, "failed", finding, f"{remedy} The bug report has the details.", log)

    try:
        _compile(settings, write_program(sample, folder), folder)
    except BuildError as error:
        return failure("It does not compile.", str(error))
    placement = Placement.read(folder)
    if not (ids := placement.choose(devices, (), ())):
        return Check(name, "ok", f"It compiles. It was not run, which takes {placement}.")
    spec = ProgramSpec.read(folder)
    expected = results(
        spec, HostSession(folder, RunOptions(), (folder / inputs.host_graph(folder)).read_bytes())
    )
    # The SDK's runtime raises what it likes, and the report must still be written.
    try:
        program = LoadedProgram(folder / inputs.QPC, ids, sdk_root(settings), placement)
        actual = results(spec, card_session(program, spec))
    except Exception as error:
        return failure("It compiles, but does not run on the card.", str(error))
    difference = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if not difference <= sample.tolerance:
        return failure(f"The card's results differ from the host's by {difference:.1%} of their size.")
    return Check(name, "ok", f"It compiles, and the card agrees with the host within {difference:.2%}.")


def write_program(sample: Sample, folder: Path) -> CompileOptions[Hardware]:
    """Write the compiler's inputs into `folder` and the weights beside it, as any build lowers them."""
    options = CompileOptions(
        "ai100",
        sample.part,
        sample.precision,
        sample.hardware,
        sample.shapes,
        (tiny_graphs.IMAGE_SIZE,) * sample.has_images,
        comp_ctx_lengths=sample.comp_ctx_lengths,
    )
    options = replace(options, forms=(forms := choose_forms(tiny_graphs.FACTS, options)))
    has_slots = bool(sample.shapes and sample.shapes.full_batch_size)
    weights = tiny_graphs.SeededWeights()
    chooser = SchemeChooser(sample.precision, weights, DIALECT.holds, DIALECT.floats)
    lowering = GraphOptions(chooser.choose, has_slots, forms)
    is_tower = sample.part.graph.is_tower
    source = (
        tiny_graphs.tower()
        if is_tower
        else tiny_graphs.language_model(
            sample.mixer, sample.window, sample.hardware.partitions, has_images=sample.has_images
        )
    )
    model, data = lower(source, DIALECT, lowering)
    folder.mkdir(parents=True)
    data.write(folder.parent, weights, Progress())
    (folder / inputs.GRAPH).write_bytes(serialised(model))
    takes, gives = (tuple(map(describe, ports)) for ports in (model.graph.inputs, model.graph.outputs))
    interface = Interface(
        takes, gives, tiny_graphs.VISION if sample.has_images else None, weights=0, matmul_weights=0
    )
    spec = ProgramSpec(
        target=options.target,
        part=options.part,
        precision=options.precision,
        shapes=options.shapes,
        specializations=specializations(options, interface),
        interface=interface,
        graph=inputs.GRAPH,
        static_shapes=True,
        known_forms_only=not is_tower,
        context=forms.context,
    )
    spec.write(folder)
    write_checked_inputs(folder, spec, sample.hardware)
    if sample.hardware.finds_fp32_nodes:
        (layer,) = (function for function in model.functions.values() if function.domain == LAYERS)
        write_fp32_nodes(
            folder, [node_name(node) for node in layer if node.op_type in ("CustomRMSNorm", "Softmax")]
        )
    return options


def _compile(settings: Settings, options: CompileOptions[Hardware], folder: Path) -> None:
    call = arguments.vendor_call(settings, options)
    assert call is not None
    graph = Path(shutil.copy(folder / inputs.GRAPH, folder.parent))  # It must lie beside its weights.
    words = call.options.arguments({}, out=folder, export=folder.parent, prepared=folder, graph=graph)
    compile_program(folder, call.options, words, Progress())


def results(spec: ProgramSpec, session: Session) -> np.ndarray:
    """Return a tower's features of an image, or the logits of a prompt and a few steps. Close the session."""
    random, vision = np.random.RandomState(0), tiny_graphs.VISION
    grid = vision.grid(*tiny_graphs.IMAGE_SIZE)
    with closing(session):
        if spec.part.graph.is_tower:
            pixels = random.uniform(-1, 1, (grid[0] * grid[1], tiny_graphs.PATCH_WIDTH)).astype(np.float32)
            return encode_image(session, spec, pixels, grid)["vision_embeds"]
        text = Span(ids := random.randint(vision.image_token_id, size=_PROMPT + _STEPS))
        if spec.interface.vision:
            count = vision.tokens(grid)
            ids[_PROMPT - count : _PROMPT] = vision.image_token_id
            features = random.standard_normal((count, tiny_graphs.HIDDEN)).astype(np.float32)
            text = image_span(ids, [grid], {"vision_embeds": features}, vision)
        sequences = Sequences(spec, session, session)
        slot = sequences.slots - 1
        prompt = [sequences.extend({slot: text[:_PROMPT]})[slot]] if spec.part.prefills else []
        if sequences.runner.sampler:
            _check_draws(sequences, slot)
        if guesses := spec.context.guesses:  # The first of them stays.
            prompt.append(sequences.extend({slot: Span(ids[: 1 + guesses], tentative=guesses)}, "all")[slot])
            sequences.rewind(slot, _PROMPT + 2)
        return np.concatenate([*prompt, sequences.extend({slot: text[_PROMPT:]}, "all")[slot]])


def _check_draws(sequences: Sequences, slot: int) -> None:
    """Have the card draw with settings that leave one choice, and compare that with the host's."""
    length, device = sequences.length(slot), sequences.runner.sampler
    assert device is not None
    (logits,) = sequences.extend({slot: Span([0])})[slot]
    first, second = np.argsort(-logits)[:2].tolist()
    for sampling in (
        Sampling(suppress_tokens=[first]),
        Sampling(1.0, top_k=1, repetition_penalty=50, suppress_tokens=[0, second]),
        Sampling(0.5, top_p=0.001, top_k=20),
    ):
        sequences.rewind(slot, length)
        draw = Sampler(sampling, 0, [first]).draw_for(device)
        sequences.extend({slot: Span([0], draw=draw)})
        if draw is None or draw.token != Sampler(sampling, 0, [first]).choose(logits):
            raise StageError(f"The card drew another token than the host from its logits, with {sampling}.")
    sequences.rewind(slot, length)
