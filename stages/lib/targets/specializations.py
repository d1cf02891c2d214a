"""Works out the values that a graph's symbolic dimensions take in each compiled variant."""

from typing import Any

from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import COMP_CTX_LENGTHS, LOGITS_TO_KEEP, Interface
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import VisionFacts, image_grids
from stages.lib.targets.compile_options import CompileOptions

Symbols = dict[str, int]


def specializations(options: CompileOptions[Any], interface: Interface) -> tuple[Symbols, ...]:
    """Return the values for each variant: prefill before decode, one for each image size, or the part's."""
    vision, part = interface.vision, options.part
    if part.graph.is_tower:
        assert vision is not None
        return tuple(_tower(grid, vision) for grid in image_grids(options.image_sizes, vision))
    if options.shapes is None:
        return part.variants
    prefill, decode = _language(options.shapes)
    steps = [decode | {"seq_len": n} for n in (options.forms or Forms()).context.step_lengths]
    if LOGITS_TO_KEEP in interface.names:
        prefill |= {LOGITS_TO_KEEP: 1}
        steps = [step | {LOGITS_TO_KEEP: step["seq_len"]} for step in steps]
    variants = [prefill] * part.prefills + steps * part.decodes
    if prefill == decode:
        variants = variants[:1]
    if options.forms and COMP_CTX_LENGTHS in interface.names:
        lengths = options.forms.context.read_lengths
        variants = [
            symbols | {COMP_CTX_LENGTHS: length}
            for symbols in variants
            for length in lengths(part, symbols["seq_len"])
        ]
    images = _image_inputs(options, options.shapes, vision) if vision else {}
    return tuple(symbols | images for symbols in variants)


def _language(shapes: Shapes) -> tuple[Symbols, Symbols]:
    slots = shapes.full_batch_size and shapes.slots
    state = {"ctx_len": shapes.ctx_len} | ({"full_batch_size": slots} if slots else {})
    prefill = {"batch_size": 1 if slots else shapes.batch_size, "seq_len": shapes.prefill_seq_len}
    decode = {"batch_size": shapes.rows, "seq_len": 1}
    return prefill | state, decode | state


def _image_inputs(options: CompileOptions[Any], shapes: Shapes, vision: VisionFacts) -> Symbols:
    largest = max(vision.tokens(grid) for grid in image_grids(options.image_sizes, vision))
    # By default the tower's own size, so that a client can pass one image's features on as they come.
    size = (options.forms or Forms()).vision_size or min(largest, max(shapes.ctx_len - 1, 1))
    return {"vision_batch_size": shapes.batch_size, "vision_size": size} | _deepstack(vision)


def _tower(grid: tuple[int, int], vision: VisionFacts) -> Symbols:
    if vision.tile:
        return {"batch_size": 1}
    symbols = {"batch_size": 1, "time": 1, "grid_h": grid[0], "grid_w": grid[1]}
    patches, width = vision.pixel_shape(grid)
    sizes = {"grid_height": patches, "grid_width": width, "vision_size": vision.tokens(grid)}
    return symbols | sizes | _deepstack(vision)


def _deepstack(vision: VisionFacts) -> Symbols:
    return {"num_feature_layers": vision.deepstack_layers} if vision.deepstack_layers else {}
