"""Runs a search: tries one candidate after another, and validates the best."""

from pipeline.building.trying import calculated_speed, can_be_timed
from pipeline.choosing.candidates import list_candidates
from pipeline.choosing.search import Candidate, Search
from pipeline.choosing.trials import Trials
from pipeline.choosing.verdict import with_figures
from stages.errors import InputError
from stages.progress import Progress


def choose(trials: Trials, progress: Progress, *, is_exhaustive: bool = False) -> Search:
    """Return the finished search. Its best candidate, if it has one, has passed validation."""
    footprint = trials.read_model()
    _check_speed_limits(trials)
    search = Search(trials.settings.limits, list_candidates(trials, footprint), is_exhaustive)
    while True:
        _exhaust(search, trials, progress)
        if search.tried and not search.best:
            _find_what_meets_the_loss(search, trials, progress)
        if not (best := search.best):
            return search
        trials.validate(best)
        if not best.error:
            return search
        progress.note(_found(best))


def _find_what_meets_the_loss(search: Search, trials: Trials, progress: Progress) -> None:
    """This tells limits that contradict each other from one that cannot be met. Plain builds will do."""
    limits = [limit for limit in search.limits if limit.figure == "kl"]
    plain = [each for each in search.candidates if each.is_tried or not (each.is_calibrated or each.options)]
    if limits and not (eased := Search(limits, plain)).best:
        _exhaust(eased, trials, progress)


def _exhaust(search: Search, trials: Trials, progress: Progress) -> None:
    while candidate := search.next():
        progress.note(f"Trying {candidate.name} ({_left(search)})")
        trials.measure(candidate)
        progress.note(_found(candidate))


def _left(search: Search) -> str:
    return f"at most {others} more to try" if (others := len(search.pending) - 1) else "the last to try"


def _found(candidate: Candidate) -> str:
    if candidate.error:
        return f"{candidate.name} failed: {candidate.error}"
    return f"Tried {candidate.name}, {with_figures(candidate, ('kl', 'size', 'tokens_per_s'))}"


def _check_speed_limits(trials: Trials) -> None:
    request, prompt_tokens = trials.request, trials.prompt_tokens
    if trials.has_speed_limit and not (can_be_timed(request) or calculated_speed(request, prompt_tokens)):
        raise InputError(
            f"This machine has no device to time {request.target_name} on, and its speed cannot be "
            "calculated. Remove choose.max_ttft and choose.min_tokens_per_s, or choose where the device is."
        )
