"""Proves that checking guesses changes no logit of a program, and so no token of any seed."""

from dataclasses import replace

import numpy as np

from stages.lib.probes.report import ValidationReport
from stages.lib.probes.statistics import divergence
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.speculation.methods import HEAD_NEEDS_OUR_KERNELS, check_takes_guesses
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.recording import Recording

_ROUNDS = ((3, 5), (1, 0), (0, 2), (0, 0))
"""The numbers of right guesses, and of wrong ones after them, in each run."""
_PROMPT = 28
"""The first guesses then cross the end of a page."""
_CASE = "right and wrong guesses of speculative decoding"


def judge_guessing(
    report: ValidationReport, harness: Harness, budget: float, *, runs_whole: bool
) -> ValidationReport:
    """Add whether the program gives the same bits with guesses, which `speculation.method=auto` requires.

    A method that was asked for by name may differ in the last digits, and fails the build past `budget`.
    `runs_whole` says whether this machine can open the program with all its layers.
    """
    method = harness.decode_spec.part.speculation
    is_asked = method not in ("auto", "off") or (harness.spec.context.guesses > 0 and not harness.is_paged)
    if method == "mtp" and not (harness.is_paged or harness.head_spec):
        check_takes_guesses(method, HEAD_NEEDS_OUR_KERNELS)
    if not (is_asked or harness.is_paged):
        return report
    if not (runs_whole or harness.is_paged):
        return report.having_tried({_CASE: False})
    with harness.opened(None, Recording()) as sequences:
        if is_asked:
            check_takes_guesses(method, sequences.why_no_guesses)
        tokens = max((probe.token_ids for probe in harness.probes if not probe.grids), key=len)
        logits = _with_and_without_guesses(sequences, list(tokens))
    report = report.having_tried({_CASE: logits is not None})
    if logits is None:
        return report
    if np.array_equal(*logits):
        # Rows give no promise of the same bits, so there one probe proves nothing of the next.
        return replace(report, same_bits_with_guesses=harness.is_paged)
    if not is_asked:
        note = "Guessing ahead would change the last digits of the logits, so speculation.method=auto is off."
        return replace(report, notes=(*report.notes, note))
    if not (kl := float(divergence(*logits).mean())) <= budget:
        raise report.failed(
            f"With guesses, the program's logits are KL {kl:.2g} from its own without them, past the budget "
            f"of {budget:g}. Give speculation.method=off."
        )
    note = f"Guesses change the last digits of the logits here (KL {kl:.1g}), and so may decide a near-tie."
    return replace(report, notes=(*report.notes, note))


def _with_and_without_guesses(
    sequences: Sequences, tokens: list[int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the logits after the same tokens both ways, or None if the program has no room for guesses."""
    most, allocator = sequences.most_tentative, sequences.allocator
    rounds = [(min(right, most), min(wrong, most - min(right, most))) for right, wrong in _ROUNDS]
    room = min(len(tokens), sequences.max_length, allocator.original_context or len(tokens))
    start = at = min(_PROMPT, room - 1 - max(sum(right + 1 for right, _ in rounds), sum(rounds[0])))
    if sequences.why_no_guesses or start < 1:
        return None
    sequences.extend({0: Span(tokens[:start])})
    prompt, guessed = sequences.snapshot(0), []
    for right, wrong in rounds:
        stop = at + 1 + right
        # Neighbouring ids are other tokens, and within the vocabulary.
        given = tokens[at:stop] + [abs(token - 1) for token in tokens[stop : stop + wrong]]
        guessed.append(
            sequences.extend({0: Span(given, tentative=len(given) - 1)}, "all")[0][: 1 + right].copy()
        )
        sequences.rewind(0, at := stop)
    sequences.restore(0, prompt)
    plain = [sequences.extend({0: Span([token])})[0].copy() for token in tokens[start:at]]
    return np.concatenate(guessed), np.concatenate(plain)
