"""The scheduler's decisions. There is no model and no session here: a step only moves the cursors on."""

from dataclasses import replace

import pytest

from stages.errors import InputError
from stages.lib.ir.paging import PAGE_TOKENS, Pool
from stages.lib.runtime.runners.runner import StepLimits
from stages.lib.runtime.scheduling.scheduler import RequestScheduler
from stages.lib.runtime.state.pages import PageAllocator
from stages.lib.runtime.state.slots import SlotAllocator
from tests.stages.lib.runtime.serving import request
from tests.stages.lib.runtime.toy import CTX_LEN, toy_spec

ENTRY, CHUNK, BESIDE = 4096, 128, 48
DENSE, WINDOWED, HYBRID = ["pages.0"], ["pages.64"], ["pages.0", "states"]


class Plan:
    """Steps a scheduler over paged state. Every answer is the token 1, over and over."""

    def __init__(self, pools=DENSE, slots=4, entries=10_000, ctx_len=4096, original_context=None, alone=0):
        spec = toy_spec("cpu", full_batch_size=slots, chunk=CHUNK, ctx_len=ctx_len)
        spec = replace(spec, interface=replace(spec.interface, original_context=original_context))
        pools = [Pool(name, "float32", ENTRY // 4) for name in pools]
        self.allocator = PageAllocator(spec, pools, entries * ENTRY)
        self.scheduler = RequestScheduler(self.allocator, StepLimits(CHUNK, CHUNK, BESIDE, alone=alone))
        self.names, self.computed, self.most_entries = {}, 0, 0

    def add(self, **completions):
        self.names |= {completion: name for name, completion in completions.items()}
        self.scheduler.add(list(completions.values()))

    def step(self):
        step, cursors = self.scheduler.schedule(), self.allocator.cursors
        self.most_entries = max(self.most_entries, self.allocator.used_bytes // ENTRY)
        for each, count in step.items():
            completion, start = each.completion, cursors[each.slot].length
            cursors[each.slot] = cursors[each.slot].after(completion.span(start, start + count))
            self.computed += count
            if start + count == each.length:
                completion.token_ids.append(1)
                if len(completion.token_ids) == completion.max_new_tokens:
                    self.scheduler.remove(each)
        return {self.names[each.completion]: count for each, count in step.items()}

    def finish(self):
        steps = []
        while self.scheduler.running or self.scheduler.waiting:
            steps.append(self.step())
            assert steps[-1]
        return steps


def text(length, first=100_000):
    return list(range(first, first + length))


def test_a_prompt_goes_in_chunks_and_then_a_token_at_a_time():
    (plan := Plan()).add(a=request(text(300), 3))
    assert plan.finish() == [{"a": count} for count in (128, 128, 44, 1, 1)]


def test_a_step_takes_a_smaller_chunk_together_with_the_tokens_of_other_calls():
    (plan := Plan()).add(a=request(text(5), 9))
    plan.step()
    plan.add(b=request(text(130, 7), 2))
    assert [plan.step() for _ in range(4)] == [{"a": 1, "b": count} for count in (48, 48, 34, 1)]


def test_a_prompt_takes_several_chunks_at_once_only_while_it_delays_no_answer():
    (plan := Plan(alone=512)).add(a=request(text(700), 3))
    assert [plan.step() for _ in range(2)] == [{"a": 512}, {"a": 188}]
    plan.add(b=request(text(700, 7), 1))
    assert plan.finish() == [{"a": 1, "b": 48}, {"a": 1, "b": 48}, {"b": 512}, {"b": 92}]


def test_a_prompt_goes_chunk_by_chunk_if_its_window_has_no_room_for_more():
    (plan := Plan(WINDOWED, entries=8, alone=512)).add(a=request(text(600), 1, reuse_prefix=False))
    assert plan.finish() == [{"a": count} for count in (128, 128, 128, 128, 88)]


def test_a_prompt_that_fits_a_chunk_is_not_cut_for_other_calls():
    (plan := Plan()).add(a=request(text(5), 9))
    plan.step()
    plan.add(b=request(text(128, 7), 2))
    plan.add(c=request(text(100, 900), 2))
    assert [plan.step() for _ in range(2)] == [{"a": 1, "b": 128}, {"a": 1, "b": 1, "c": 100}]


def test_short_prompts_share_a_step_and_one_call_s_answers_are_decoded_together():
    (plan := Plan()).add(a=request(text(100, 0), 2), b=request(text(20, 200), 2), c=request(text(50), 2))
    assert plan.finish() == [{"a": 100, "b": 20, "c": 8}, {"c": 42}, {"a": 1, "b": 1, "c": 1}]


def test_memory_follows_the_tokens():
    plan = Plan(slots=64, ctx_len=8192)
    plan.add(**{f"r{n}": request(text(40, 100 * n), 11) for n in range(64)})
    plan.finish()
    assert plan.most_entries * PAGE_TOKENS == 64 * 64


def test_a_window_gives_back_the_pages_that_it_has_left_behind():
    (plan := Plan(WINDOWED)).add(a=request(text(3000), 500, reuse_prefix=False))
    plan.finish()
    assert plan.most_entries == (64 + CHUNK) // PAGE_TOKENS


@pytest.mark.parametrize("pools", [DENSE, HYBRID], ids="+".join)
@pytest.mark.parametrize("own", [10, 100])
def test_a_shared_prefix_is_computed_once_and_held_once(pools, own):
    plan = Plan(pools, slots=32)
    for number in range(32):
        plan.add(**{f"r{number}": request(text(2000) + text(own, 1000 * number), 40)})
    plan.finish()
    assert plan.computed == 2000 + 32 * (own + 39)
    each = -(-(2000 % PAGE_TOKENS + own + 39) // PAGE_TOKENS) + 2 * (pools == HYBRID)
    assert plan.most_entries <= 2000 // PAGE_TOKENS + 32 * each + 2


def test_a_request_waits_until_its_state_fits():
    plan = Plan(entries=8, ctx_len=256)
    plan.add(a=request(text(100), 3))
    plan.add(b=request(text(150, 0), 1))
    assert plan.finish() == [{"a": 100}, {"a": 1}, {"a": 1}, {"b": 128}, {"b": 22}]


def test_kept_prefixes_go_first_and_the_oldest_of_them_first():
    plan = Plan(entries=8, ctx_len=256)
    for first in (0, 1000, 2000):
        plan.add(old=request(text(64, first), 1))
        plan.finish()
    plan.add(new=request(text(100), 1))
    plan.finish()
    assert [each.cursor.keys[0] for each in plan.allocator.snapshots] == [1000, 2000, 100_000]


def test_the_latest_request_is_set_aside_when_memory_runs_out_and_then_resumed():
    plan, first, second = Plan(entries=4, ctx_len=128), request(text(60), 40), request(text(60, 0), 40)
    plan.add(a=first, b=second)
    steps = plan.finish()
    assert steps[4:6] == [{"a": 1, "b": 1}, {"a": 1}]
    assert steps[40:43] == [{"b": 60}, {"b": 5}, {"b": 1}]
    assert (len(first.token_ids), len(second.token_ids), second.cached_tokens) == (40, 40, 0)
    assert plan.most_entries == 4


@pytest.mark.parametrize("short_of", [{"slots": 3}, {"slots": 8, "entries": 3, "ctx_len": 64}], ids=str)
def test_one_call_cannot_hold_everything_while_another_waits(short_of):
    (plan := Plan(**short_of)).add(**{f"r{n}": request(text(2, 10 * n), 20) for n in range(9)})
    assert plan.step().keys() == {"r0", "r1", "r2"}
    plan.add(other=request(text(2), 5))
    assert plan.step().keys() == {"r0", "r1", "other"}
    plan.finish()
    assert sorted(len(completion.token_ids) for completion in plan.names) == [5, *[20] * 9]


def test_what_a_request_had_when_it_was_set_aside_serves_only_itself():
    (plan := Plan(HYBRID, slots=2)).add(a=request(text(20, 0), 9), b=request(text(20), 9))
    for _ in range(3):
        plan.step()
    plan.add(prober=(prober := request([*text(20), 1, 1, 5], 1)))
    assert [plan.step(), plan.step()] == [{"a": 1, "prober": 3}, {"b": 1}]
    assert prober.cached_tokens == 20


def test_calls_take_turns_for_a_single_slot():
    (plan := Plan(slots=1)).add(a=request([1], 1), b=request([2], 1))
    plan.add(other=request([3], 1))
    assert plan.finish() == [{"a": 1}, {"other": 1}, {"b": 1}]


def test_longrope_s_two_rotations_never_share_state():
    (plan := Plan(original_context=64)).add(a=request(text(63), 4))
    assert [step["a"] for step in plan.finish()] == [63, 1, 63, 2, 1]
    plan.add(short=(short := request(text(60), 1)), long=(long := request(text(70), 1)))
    plan.finish()
    assert (short.cached_tokens, long.cached_tokens) == (48, 48)
    assert {each.key.is_long for each in plan.allocator.snapshots} == {False, True}


def test_a_program_that_cannot_hold_one_request_is_refused():
    with pytest.raises(InputError, match=r"one request of 256 tokens takes 32\.8 kB.*allows 28\.7 kB"):
        Plan(entries=7, ctx_len=256)
    assert Plan(entries=20, ctx_len=256).allocator.capacity == 20 * PAGE_TOKENS


def test_slots_on_the_host_count_in_full_and_those_on_a_device_not_at_all():
    slot = CTX_LEN * 6 * 8
    free, fixed = (toy_spec(target, full_batch_size=4) for target in ("cpu", "ai100"))
    assert SlotAllocator(free, 3 * slot - 1, on_host=True).capacity == 2 * CTX_LEN
    assert SlotAllocator(fixed, 1, on_host=False).capacity == 4 * CTX_LEN
    for spec, budget in ((free, slot - 1), (fixed, 4 * slot - 1)):
        with pytest.raises(InputError, match="Lower ctx_len"):
            SlotAllocator(spec, budget, on_host=True)
