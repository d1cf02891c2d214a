"""What an emulator gets of the probes follows the runs that there is time for."""

from stages.lib.probes.inputs import Passage, Probe
from stages.lib.uses.generate.rationing import ration
from stages.lib.uses.generate.trials import fit_trials


def probe(name, prompt, steps, **fields):
    return Probe(name, (0,) * (prompt + steps), tuple(range(prompt - 1, prompt + steps)), **fields)


TRIALS = fit_trials(
    [probe("essay", 277, 24), probe("recipe", 45, 20), probe("image", 20, 9, grids=((2, 2),))], 512
)
PASSAGES = [Passage(f"{kind} {n}", kind, (0,) * 127) for kind in ("prose", "code") for n in (1, 2)]


def names(runs):
    return [[each.name for each in chosen] for chosen in ration(TRIALS, PASSAGES, runs, 128)]


def test_with_no_time_it_gets_one_of_each():
    assert names(0) == [["recipe", "image"], ["prose 1"]]


def test_with_more_it_gets_several_chunks_and_each_kind_of_text_in_turn():
    assert names(8) == [["recipe", "image"], ["prose 1", "code 1"]]
    assert names(18) == [["recipe", "image", "essay"], ["prose 1", "code 1", "prose 2", "code 2"]]


def test_a_trial_keeps_its_prompt_and_two_decode_steps():
    assert [trial.stops for trial in ration(TRIALS, PASSAGES, 0, 128)[0]] == [(44, 45, 46), (19, 20, 21)]
