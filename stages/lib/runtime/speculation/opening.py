"""Opens what a program guesses with, and divides the memory for state between that and the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import DRAFT
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session
from stages.lib.runtime.speculation.drafters import Drafter, DraftModel
from stages.lib.runtime.speculation.guessers import Forced, Lookup
from stages.lib.runtime.speculation.head import DraftHead, HiddenStates
from stages.lib.runtime.speculation.methods import check_takes_guesses, choose_methods, unused_draft
from stages.lib.runtime.speculation.speculator import PaddingSpeculator, Speculator
from stages.lib.runtime.state.slots import whole_state_bytes


class Guessing(NamedTuple):
    sequences: Sequences
    """The model's own."""
    speculator: Speculator | None
    methods: tuple[str, ...]
    note: str


def open_guessing(
    program: BaseProgram, spec: ProgramSpec, sessions: Sequence[Session], options: RunOptions, budget: int
) -> Guessing:
    """`sessions` are the model's. The first prefills, and the last decodes."""
    bundle, sequences = program.bundle, Sequences(spec, sessions[0], sessions[-1], budget)
    decode, has = (
        bundle.stateful_specs[-1],
        {DRAFT: DRAFT in bundle.companions, "mtp": spec.interface.draft_head},
    )
    methods, note = choose_methods(
        decode.part.speculation,
        options.speculation,
        [name for name in has if has[name]],
        sequences.why_no_guesses,
        is_paged=sequences.is_paged,
        has_same_bits=bundle.has_same_bits,
    )
    drafter: Drafter | None = None
    if DRAFT in methods:
        draft = bundle.companions[DRAFT]
        facts, own = ModelFacts.read(draft.model), draft.main_spec.resized(options.ctx_len, options.slots)
        facts.check_context(options.ctx_len)
        session = program.open_part(own, DRAFT)
        with _sharing(budget, spec, own) as share:
            shared = Sequences(spec, sessions[0], sessions[-1], budget - share)
            drafts = Sequences(own, session, session, share)
        why_not = drafts.why_no_guesses or _why_not_beside(session, sessions[-1])
        if options.speculation == DRAFT:
            check_takes_guesses(DRAFT, why_not, "this draft")
        if why_not:
            methods, note = tuple(m for m in methods if m != DRAFT), unused_draft(why_not)
        else:
            sequences, stops = shared, program.facts.stop_token_ids
            drafter = DraftModel(drafts, program.facts.vocab_size, facts.vocab_size, stops)
    elif "mtp" in methods:
        model, head = HiddenStates(sessions[-1]), HiddenStates(program.open_part(decode, head=True))
        with _sharing(budget, spec, spec.draft_head) as share:
            sequences = model.sequences(spec, budget - share)
            drafter = DraftHead(head.sequences(spec.draft_head, share), head, model)
    # Every method also takes the tokens that a grammar forces.
    guessers = (Forced, Lookup) if "lookup" in methods else (Forced,)
    kind = PaddingSpeculator if spec.static_shapes else Speculator
    return Guessing(sequences, kind(sequences, guessers, drafter) if methods else None, methods, note)


def _why_not_beside(drafter: Session, model: Session) -> str:
    return drafter.why_not_beside(model) if hasattr(drafter, "why_not_beside") else ""


@contextmanager
def _sharing(budget: int, model: ProgramSpec, drafter: ProgramSpec) -> Iterator[int]:
    """Yield the drafter's share of the budget. An error in the block says that the budget is shared."""
    needed = whole_state_bytes(drafter)
    try:
        yield max(budget * needed // (needed + whole_state_bytes(model)), 1)
    except InputError as error:
        raise InputError(
            f"The model and its draft share the memory for state, unless speculation.method=lookup. {error}"
        ) from error
