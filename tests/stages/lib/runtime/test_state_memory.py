import mmap

import numpy as np
import psutil
import pytest

import pipeline
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.state_memory import give_back, zeroed_state


def test_it_is_an_ordinary_array_of_zeros():
    state = zeroed_state((2, 3), "float16")
    state[1] = 4
    np.testing.assert_array_equal(state, np.array([[0] * 3, [4] * 3], np.float16), strict=True)
    assert zeroed_state((2, 0), "float32").shape == (2, 0)


def test_more_than_the_machine_can_address_is_a_memory_error():
    with pytest.raises(MemoryError):
        zeroed_state((2**30, 2**30), "float32")


@pytest.mark.parametrize(("start", "size", "freed"), [(0, 4, (0, 4)), (1, 10, (4, 8)), (1, 5, (0, 0))])
def test_only_whole_pages_are_given_back_however_large_they_are(monkeypatch, start, size, freed):
    """The numbers count quarters of a page."""
    quarter = mmap.PAGESIZE
    monkeypatch.setattr(mmap, "PAGESIZE", 4 * quarter)
    memory = mmap.mmap(-1, 12 * quarter, mmap.MAP_PRIVATE)
    memory.write(b"x" * len(memory))
    give_back(memory, start * quarter, size * quarter)
    assert [at for at in range(12) if not memory[at * quarter]] == list(range(*freed))


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_resident_memory_follows_the_tokens_and_not_the_slots(build, kernels):
    shapes = ("full_batch_size=8", "ctx_len=16384")
    path = build("model=llama", *shapes, "until=compile").step("compile").path
    with pipeline.load_program(path, kernels=kernels) as program:
        program.generate([[5]], max_new_tokens=2, reuse_prefix=False)
        before = psutil.Process().memory_info().rss
        program.generate([[slot] for slot in range(8)], max_new_tokens=2, ignore_stop=True)
        grown = psutil.Process().memory_info().rss - before
    states = ProgramSpec.read(path).interface.states
    reserved = sum(4 * 8 * port.shape[1] * 16384 * port.shape[3] for port in states)
    assert grown < reserved / 10
