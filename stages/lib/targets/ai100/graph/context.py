"""Chooses how a program keeps its context and attends to it, for its model, its shapes and its devices."""

from collections.abc import Iterator, Sequence

from stages.lib.ir.forms import ContextForms
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.compile_options import CompileOptions

SHORT_CONTEXT = 4096
"""Up to this length the cache is read whole, as in nearly all of QEfficient's examples."""
MAX_LENGTHS = 5
"""Each length adds a specialization of prefill and one of decode, which take time to compile."""
BLOCK_BYTES = {"ai100": 6 * 2**20, "ai200": 12 * 2**20}
"""This is three quarters of a core's fast memory. The rest is left for what a block is multiplied with."""
BLOCK_SIZES = tuple(2**power for power in range(7, 15))
MAX_BLOCKS = 64
"""Blocks are unrolled, at about 25 nodes each in every layer. More or smaller ones would swamp the graph."""
_FP16_BYTES, _INDEX_BYTES = 2, 8


def choose_context(facts: ModelFacts, options: CompileOptions[Hardware]) -> ContextForms:
    layout, shapes, hardware = facts.layout, options.shapes, options.hardware
    assert shapes is not None
    # A prefill program lays its state out for the decode program, which reads it at every step.
    devices = (options.decode_hardware or hardware).slices
    copies = kv_copies(layout.heads, layout.kv_heads, devices) if hardware.replicate_kv_heads else 1
    block = hardware.attention_block_size
    if block is None and shapes.ctx_len > SHORT_CONTEXT:
        shortest = min(-(-shapes.ctx_len // MAX_BLOCKS), BLOCK_SIZES[-1])
        block = max(fitting_block(facts, shapes, options.part, hardware, copies), shortest)
    longest_state = shapes.ctx_len if layout.heads else 0  # A model of Mamba layers alone has no cache.
    if (
        facts.sliding_window
        and 0 < layout.window_layers == layout.attention_layers
        and not hardware.retain_full_kv
    ):
        longest_state = min(facts.sliding_window, shapes.ctx_len)
    # Several lengths would cost a program that checks guesses its plain step, so they must be asked for.
    given = (options.comp_ctx_lengths or ()) if options.part.guesses else options.comp_ctx_lengths
    lengths = comp_ctx_lengths(given, shapes.ctx_len)
    return ContextForms(
        comp_ctx_lengths=lengths if longest_state == shapes.ctx_len else (),
        attention_block=block if block and block < longest_state else None,
        head_block=hardware.head_block_size,
        window_states=not hardware.retain_full_kv,
        kv_copies=copies,
        tag=hardware.state_tag,
        ctx_len=shapes.ctx_len,
        guesses=options.part.guesses,
    )


def comp_ctx_lengths(given: Sequence[int] | None, ctx_len: int) -> tuple[int, ...]:
    """Return the lengths in order, with `ctx_len` as the last. By default each is half of the next."""
    if given is None:
        doublings = (SHORT_CONTEXT * 2**power for power in range(ctx_len.bit_length()))
        given = [length for length in doublings if length < ctx_len][1 - MAX_LENGTHS :]
    # No token takes the last position, so an entry of one less than the context is the context.
    shorter = sorted({length for length in given if length < ctx_len - 1})
    return (*shorter, ctx_len) if shorter else ()


def kv_copies(heads: int, kv_heads: int, devices: int) -> int:
    """Return the least factor of 2 or more that lets devices and query heads share the KV heads evenly."""
    factors = range(2, devices + 1) if kv_heads else ()
    return next((n for n in factors if devices % (kv_heads * n) == 0 == heads % (kv_heads * n)), 1)


def fitting_block(facts: ModelFacts, shapes: Shapes, part: Part, hardware: Hardware, copies: int) -> int:
    """Return the longest block whose scores, mask, keys and values each fit a core's fast memory."""
    layout = facts.layout
    prefill = (1 if shapes.full_batch_size else shapes.batch_size, shapes.prefill_seq_len)
    runs = [prefill] * part.prefills + [(shapes.rows, 1 + part.guesses)] * part.decodes
    score = max(min(layout.heads, hardware.head_block_size or layout.heads) * _FP16_BYTES, _INDEX_BYTES)
    vector = layout.kv_heads * copies * max(layout.head_width * _FP16_BYTES, 3 * _INDEX_BYTES)
    per_position = max(rows * max(tokens * score, vector) for rows, tokens in runs)
    room = BLOCK_BYTES[hardware.chip]
    return max((size for size in BLOCK_SIZES if size * per_position <= room), default=BLOCK_SIZES[0])


def context_notes(context: ContextForms, facts: ModelFacts, part: Part) -> Iterator[str]:
    """Tell the user of each choice that makes a program's ports or graph other than the plain ones."""
    if context.comp_ctx_lengths:
        lengths = ", ".join(map(str, context.comp_ctx_lengths))
        yield f"A step reads only as much of the cache as it needs, out of {lengths} (comp_ctx_lengths)."
    if context.guesses and 1 not in context.step_lengths:
        yield (
            f"With comp_ctx_lengths, every decode step runs {context.longest_step} tokens a row, even if it "
            "has no guesses."
        )
    if context.attention_block:
        yield (
            f"The {part.name} program attends in blocks of at most {context.attention_block} positions "
            "(hw.attention_block_size)."
        )
    if context.kv_copies > 1:
        yield (
            f"Each KV head is stored {context.kv_copies} times, since the devices outnumber the "
            f"{facts.layout.kv_heads} that the model has (hw.replicate_kv_heads)."
        )
