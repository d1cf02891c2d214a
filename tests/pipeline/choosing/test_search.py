"""The search alone, on figures that are made up."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.choosing import verdict
from pipeline.choosing.search import Candidate, Search
from pipeline.config.limits import ChooseSettings
from pipeline.figures import Loss, Speed
from stages.errors import InputError
from stages.lib.quantize.precision import Precision

MB = 10**6
PLAIN = {Precision.INT4: 91, Precision.INT8: 143, Precision.FP32: 538}
SIZES = (72, 90, 108, 126, 144)


def rising(count, low, high):
    return st.lists(st.floats(low, high), min_size=count, max_size=count, unique=True).map(sorted)


@st.composite
def worlds(draw):
    """Each candidate's KL, TTFT and rate. They keep to the search's assumptions, and to nothing else."""
    ttfts = draw(st.lists(st.floats(0.1, 1), min_size=3, max_size=3))
    plain = zip(
        [*draw(rising(2, 0.001, 0.3))[::-1], 1e-9], ttfts, draw(rising(3, 10, 300))[::-1], strict=True
    )
    calibrated = zip(
        draw(rising(5, 0.001, 0.3))[::-1],
        draw(rising(5, 0.1, 1)),
        draw(rising(5, 10, 300))[::-1],
        strict=True,
    )
    world = dict(zip([*PLAIN, *SIZES], [*plain, *calibrated], strict=True))
    gain = draw(st.floats(0.8, 1.5))
    narrower = {
        (key, ("cache",)): (kl + 1e-4, ttft / gain, rate * gain) for key, (kl, ttft, rate) in world.items()
    }
    return {(key, ()): figures for key, figures in world.items()} | narrower


def searched(world, limits, *, is_exhaustive=False, failing=()):
    figures = {
        Candidate(key, PLAIN[key] * MB, None, options)
        if key in PLAIN
        else Candidate(Precision.INT4, key * MB, f"{key}MB", options): own
        for (key, options), own in world.items()
    }
    search = Search(ChooseSettings(**limits).limits, list(figures), is_exhaustive)
    while candidate := search.next():
        kl, ttft, rate = figures[candidate]
        candidate.is_tried, candidate.error = True, "It overflows." if candidate.name in failing else None
        candidate.loss, candidate.speed = Loss(kl, None, 1, "", ""), Speed(ttft, rate, 1, "")
    return search


LIMITS = st.fixed_dictionaries(
    {},
    optional={
        "max_size": st.integers(60, 600).map("{}MB".format),
        "max_kl": st.floats(0.0005, 0.3),
        "max_ttft": st.integers(50, 1000).map("{}ms".format),
        "min_tokens_per_s": st.floats(5, 400),
    },
).filter(bool)


@settings(max_examples=150)
@given(worlds(), LIMITS, st.sets(st.sampled_from(["fp32", "int8", "calibrated 108MB"])))
def test_the_search_finds_what_trying_everything_does(world, limits, failing):
    few, every = (searched(world, limits, is_exhaustive=x, failing=failing) for x in (False, True))
    assert len(every.tried) == len(world)
    found, expected = (each.best and (each.best.loss.kl, each.best.size) for each in (few, every))
    deciding = 1 if few.wants_smallest else 0
    assert (found and found[deciding]) == (expected and expected[deciding])
    assert all(few.ruled_out(each) for each in few.candidates if not each.is_tried)


@settings(max_examples=25)
@given(worlds(), st.integers(60, 600))
def test_a_limit_on_size_takes_at_most_two_builds(world, size):
    assert len(searched(world, {"max_size": f"{size}MB"}).tried) <= 2


KL = dict(zip([*PLAIN, *SIZES], [0.27, 0.005, 0.0, 0.3, 0.09, 0.05, 0.02, 0.004], strict=True))
WORLD = {(key, ()): (kl, 0.2, 20_000 / PLAIN.get(key, key)) for key, kl in KL.items()}


@pytest.mark.parametrize(
    ("limits", "best", "builds"),
    [
        ({"max_size": "100MB"}, "calibrated 90MB", 2),
        ({"max_size": "1GB"}, "fp32", 1),
        ({"max_kl": 0.06}, "calibrated 108MB", 4),
        ({"max_kl": 0.06, "max_size": "130MB"}, "calibrated 126MB", 2),
        ({"min_tokens_per_s": 180}, "calibrated 108MB", 5),
    ],
)
def test_what_is_best(limits, best, builds):
    search = searched(WORLD, limits)
    assert (search.best.name, len(search.tried)) == (best, builds)


def test_where_failures_are_the_cause_no_limit_is_blamed():
    search = searched(WORLD, {"max_size": "80MB"}, failing=["calibrated 72MB"])
    assert verdict.why_none(search).splitlines() == [
        "Every candidate that might meet choose.max_size=80MB failed or was refused.",
        "  calibrated 72MB: It overflows.",
    ]


def test_a_speed_that_nothing_reaches_is_named_with_the_fastest():
    assert verdict.why_none(searched(WORLD, {"min_tokens_per_s": 500})).splitlines() == [
        "No candidate meets choose.min_tokens_per_s=500. Ease a limit, or take a smaller model.",
        "  choose.min_tokens_per_s=500: the nearest is calibrated 72MB, with 278 tokens/s",
    ]


@pytest.mark.parametrize(
    ("key", "typed", "bound"),
    [
        ("max_size", "700MB", 7e8),
        ("max_size", "1.5 GiB", 1.5 * 2**30),
        ("max_ttft", "300ms", 0.3),
        ("max_ttft", "1.5 seconds", 1.5),
        ("max_ttft", "0.5", 0.5),
        ("max_ttft", "2min", 120),
    ],
)
def test_limits_are_read_as_people_type_them(key, typed, bound):
    assert [limit.bound for limit in ChooseSettings(**{key: typed}).limits] == [bound]


@pytest.mark.parametrize(
    "limits", [{"max_size": "small"}, {"max_size": "0MB"}, {"max_ttft": "3MB"}, {"max_kl": -1.0}]
)
def test_a_limit_that_makes_no_sense_names_its_key(limits):
    with pytest.raises(InputError, match=f"choose.{next(iter(limits))}"):
        ChooseSettings(**limits)
