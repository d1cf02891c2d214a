import pytest

from stages.errors import InputError
from stages.lib.targets.cpu.options import resolve, run_options


def test_threads_are_chosen_at_run_time_and_not_compiled_in():
    assert run_options({"threads": 3}).threads == 3
    assert resolve({"threads": 3}, "lang") == resolve({}, "lang")


def test_no_threads_is_refused():
    with pytest.raises(InputError, match=r"hw\.threads is 0"):
        resolve({"threads": 0}, "lang")
