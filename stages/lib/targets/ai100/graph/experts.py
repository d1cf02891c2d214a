"""Chooses the form in which one program computes its experts, by the work that each form would do."""

from functools import partial

from stages.lib.ir.forms import ExpertForm
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.shared.expert_work import DENSE, GATHERED, PACKED, cheapest_form, expert_work


def choose_experts(facts: ModelFacts, options: CompileOptions[Hardware]) -> tuple[ExpertForm, list[str]]:
    """Return the form for a language program, and a note that says why if the model has experts."""
    if not facts.experts or options.shapes is None:
        return ExpertForm(), []
    count, k, asked = facts.experts, facts.layout.experts_per_token or 1, options.hardware.experts
    shapes = options.shapes
    chunk = shapes.prefill_seq_len * (1 if shapes.full_batch_size else shapes.batch_size)
    runs = {"prefill chunk": chunk} if options.part.prefills else {}
    runs |= {"decode step": shapes.rows} if options.part.decodes else {}

    cheapest = partial(cheapest_form, count=count, k=k)
    # The compiler would unpack every 4-bit expert beforehand, if none had to be gathered first.
    plain = (GATHERED,) if options.precision.quantises else (GATHERED, DENSE)
    if asked != "auto":
        form = cheapest(PACKED, max(runs.values())) if asked == "packed" else ExpertForm(asked)
        why = "as hw.experts asks"
    elif not options.part.decodes:
        form, why = cheapest((*plain, *PACKED), chunk), "which is the least work for its chunk"
    else:
        # Packing would make its prefill faster, but no packed program that decodes is known to compile.
        form = cheapest(plain, shapes.rows * (1 + options.part.guesses // 2))
        why = "which is the least work for decoding"
    return form, [_explained(form, why, options.part, runs, count, k)]


def _explained(form: ExpertForm, why: str, part: Part, runs: dict[str, int], count: int, k: int) -> str:
    name = f"packed in pieces of {form.piece} rows" if form.name == "packed" else form.name
    work = []
    for run, tokens in runs.items():
        reads, rows = expert_work(form, tokens, count, k)
        ratio = rows / (tokens * k)
        work.append(f"a {run} reads {reads} experts' weights and does {ratio:.3g}x the useful work")
    note = f"The {part.name} program's experts are {name}, {why}."
    note += f" In a layer of {count}, {', and '.join(work)}."
    if not part.shares_state and form == GATHERED and runs["prefill chunk"] * k > 2 * count:
        note += " Prefill reads less with mode=disaggregated or hw.experts=packed."
    return note
