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
from stages.lib.runtime.session import Session, SharesDevices
from stages.lib.runtime.speculation.drafters import Drafter, DraftModel
from stages.lib.runtime.speculation.guessers import Forced, Lookup
from stages.lib.runtime.speculation.head import DraftHead
from stages.lib.runtime.speculation.methods import check_takes_guesses, choose_methods, unused_draft
from stages.lib.runtime.speculation.speculator import PaddingSpeculator, Speculator
from stages.lib.runtime.state.slots import whole_state_bytes

_DRAFTERS = {DRAFT: "draft", "mtp": "draft head"}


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
        has_head_apart=bundle.head_spec is not None,
        has_same_bits=bundle.has_same_bits,
    )
    drafter: Drafter | None = None
    if method := next((name for name in has if name in methods), None):
        own, session = _open_drafter(program, method, spec, options)
        with _sharing(budget, spec, own) as share:
            shared = Sequences(spec, sessions[0], sessions[-1], budget - share)
            drafts = Sequences(own, session, session, share)
        why_not, what = drafts.why_no_guesses or _why_not_beside(session, sessions[-1]), _DRAFTERS[method]
        if (named := options.speculation) and named == method:
            check_takes_guesses(named, why_not, f"this {what}")
        if why_not:
            methods, note = tuple(m for m in methods if m != method), unused_draft(why_not, what)
        elif method == DRAFT:
            facts, own_facts = program.facts, ModelFacts.read(bundle.companions[DRAFT].model)
            own_facts.check_context(options.ctx_len)
            sequences = shared
            drafter = DraftModel(drafts, facts.vocab_size, own_facts.vocab_size, facts.stop_token_ids)
        else:
            sequences, drafter = shared, DraftHead(drafts, shared.runner)
    # Every method also takes the tokens that a grammar forces.
    guessers = (Forced, Lookup) if "lookup" in methods else (Forced,)
    kind = PaddingSpeculator if spec.static_shapes else Speculator
    return Guessing(sequences, kind(sequences, guessers, drafter) if methods else None, methods, note)


def _open_drafter(
    program: BaseProgram, method: str, model: ProgramSpec, options: RunOptions
) -> tuple[ProgramSpec, Session]:
    bundle = program.bundle
    if method == DRAFT:
        own = bundle.companions[DRAFT].main_spec.resized(options.ctx_len, options.slots)
        return own, program.open_part(own, DRAFT)
    holder = bundle.head_spec or bundle.stateful_specs[-1]
    return bundle.head_spec or model.draft_head, program.open_part(holder, head=True)


def _why_not_beside(drafter: Session, model: Session) -> str:
    return drafter.why_not_beside(model) if isinstance(drafter, SharesDevices) else ""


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
