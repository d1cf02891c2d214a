"""Settles which methods of guessing a program gets when it is opened, or says why it cannot have one."""

from collections.abc import Sequence

from stages.errors import InputError
from stages.lib.parts import Speculation

HEAD_NEEDS_OUR_KERNELS = "on cpu a draft head runs only on our kernels"
_BUILD_WITH = {
    "draft": "a draft. Build it with speculation.model=CHECKPOINT",
    "mtp": "a draft head. Build it with speculation.method=mtp",
}


def choose_methods(
    built: Speculation,
    asked: Speculation | None,
    drafters: Sequence[str],
    why_not: str,
    *,
    is_paged: bool,
    has_head_apart: bool,
    has_same_bits: bool,
) -> tuple[tuple[str, ...], str]:
    """Return the methods that will guess, and a note for the user if there is one.

    `drafters` names those that the program has, the best first. `why_not` is a clause on why it cannot check
    guesses here. That is an error only if whoever opens it asked, so that a pack runs wherever it is taken.
    """
    method = asked or built
    if method == "auto":
        if is_paged and has_same_bits and not why_not:
            return ("lookup", *drafters[:1]), ""
        reason = why_not or "it could decide a near-tie. speculation.method=draft uses it anyway"
        return (), unused_draft(reason) if "draft" in drafters else ""
    if method == "off":
        return (), ""
    if method != "lookup" and method not in drafters:
        raise InputError(f"speculation.method={method} needs a program that has {_BUILD_WITH[method]}.")
    if method == "mtp" and not (is_paged or has_head_apart):
        why_not = HEAD_NEEDS_OUR_KERNELS
    if why_not and not asked:
        return (), f"speculation.method={method} is off here, because {why_not}."
    check_takes_guesses(method, why_not)
    return (method,), ""


def unused_draft(reason: str, what: str = "draft") -> str:
    return f"The {what} is not used here, because {reason}."


def check_takes_guesses(method: str, why_not: str, whose: str = "this program") -> None:
    if why_not:
        raise InputError(
            f"speculation.method={method} is not supported for {whose}, because {why_not}. "
            "Give speculation.method=off."
        )
