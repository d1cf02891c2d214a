import pytest

from stages.errors import InputError
from stages.lib.targets.cpu.target import TARGET, Settings
from tests.support.parts import PARTS


def test_threads_are_chosen_at_run_time_and_not_compiled_in():
    assert TARGET.run_options(Settings(threads=3)).threads == 3
    assert TARGET.hardware(Settings(threads=3), PARTS["lang"]) == TARGET.hardware(Settings(), PARTS["lang"])


def test_no_threads_is_refused():
    with pytest.raises(InputError, match=r"hw\.threads is 0"):
        TARGET.run_options(Settings(threads=0))
