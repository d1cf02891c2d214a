"""Shipped prefixes on the toy program, whose answers show that it was the right state."""

from dataclasses import replace

import pytest

from stages.errors import InputError
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.scheduling.shipped import STATE_FILE, ShippedPrefix, ShippedPrefixes, compute_prefix
from tests.stages.lib.runtime.serving import TURN_END, least_budget, traffic
from tests.stages.lib.runtime.test_prefixes import HYBRID, ask, every_model, every_target
from tests.stages.lib.runtime.toy import logits_alone, toy_sequences

pytestmark = pytest.mark.usefixtures("small_pages")
SYSTEM = [*range(10, 23), TURN_END]


@pytest.fixture
def start(tmp_path):
    """Computes SYSTEM on one program, and gives the batcher of another that has read it, with its notes."""
    opened = []

    def started(target="paged", kinds=HYBRID, spoil=lambda folder: None, **options):
        compute_prefix(tmp_path, toy_sequences(target, kinds=kinds), "agent", SYSTEM, "toy", "1")
        spoil(tmp_path)
        sequences = toy_sequences(target, kinds=kinds, **options)
        batcher = Batcher(sequences, [TURN_END])
        opened.append(shipped := ShippedPrefixes(sequences, batcher.scheduler))
        batcher.shipped, batcher.sequences = shipped, sequences
        batcher.notes = shipped.open([tmp_path], "toy", "1")
        return batcher

    yield started
    for shipped in opened:
        shipped.close()


def cached(batcher, prompt, **options):
    return ask(batcher, prompt, **options).cached_tokens


@every_model
@every_target
def test_every_scope_starts_from_it_and_shares_nothing_after_it(start, target, kinds):
    batcher, prompt = start(target, kinds, full_batch_size=2), [*SYSTEM, *range(30, 38), TURN_END, 8]
    assert [cached(batcher, prompt, prefix_scope=scope) for scope in "abc"] == [len(SYSTEM)] * 3
    assert cached(batcher, prompt, reuse_prefix=False) == 0


@every_model
def test_a_part_of_it_is_never_reused(start, kinds):
    batcher = start(kinds=kinds)
    assert cached(batcher, [*SYSTEM[:-1], 40, 8], prefix_scope="a") == 0
    assert cached(batcher, SYSTEM, prefix_scope="b") == 0


@every_target
def test_it_outlasts_the_limit_on_snapshots_and_is_read_again_after_a_failure(start, target):
    batcher = start(target)
    allocator = batcher.sequences.allocator
    (snapshot,) = allocator.snapshots
    batcher.scheduler.prefixes.set_limit(0)
    ask(batcher, [30] * 9)
    assert (snapshot in allocator.snapshots, allocator.kept_bytes) == (True, allocator.snapshot_bytes(14))
    batcher.abort(RuntimeError())
    assert not allocator.snapshots
    assert cached(batcher, [*SYSTEM, 8]) == len(SYSTEM)


@every_model
def test_under_the_least_budget_it_gives_way_and_comes_back(start, kinds):
    budget = least_budget(lambda budget: toy_sequences("paged", budget=budget, kinds=kinds))
    batcher = start(kinds=kinds, budget=budget, full_batch_size=3)
    allocator = batcher.sequences.allocator
    (snapshot,) = allocator.snapshots
    ask(batcher, [30] * 44)
    assert snapshot not in allocator.snapshots
    assert cached(batcher, [*SYSTEM, 8]) == len(SYSTEM)

    def check():
        assert allocator.used_bytes <= budget

    for completion in traffic(batcher, batcher.sequences, 0, 40, False, check, opening=SYSTEM):
        tokens, asked = [*completion.prompt.token_ids, *completion.token_ids], len(completion.prompt)
        assert completion.error is None
        assert completion.token_ids == [logits_alone(tokens[:n]).argmax() for n in range(asked, len(tokens))]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"runner": "another toy"}, "is from another toy"),
        ({"runner_version": "2"}, "other bits"),
        ({"fingerprint": "0" * 64}, "other weights"),
        ({"token_ids": (9,) * 47}, "Raise ctx_len"),
    ],
)
def test_state_that_does_not_suit_is_left_with_a_note(start, change, note):
    batcher = start(spoil=lambda folder: replace(ShippedPrefix.read(folder), **change).write(folder))
    assert (note in batcher.notes[0], batcher.shipped.lengths, cached(batcher, [*SYSTEM, 8])) == (True, {}, 0)


def test_one_that_does_not_fit_beside_the_slots_is_left_with_a_note(start):
    batcher = start("cpu", budget=least_budget(lambda x: toy_sequences("cpu", budget=x, kinds=HYBRID)))
    assert ("hw.state_memory" in batcher.notes[0], cached(batcher, [*SYSTEM, 8])) == (True, 0)


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"\0"])
def test_state_of_another_size_is_refused(start, change):
    with pytest.raises(InputError, match="not this program's state"):
        start(spoil=lambda at: (at / STATE_FILE).write_bytes(change((at / STATE_FILE).read_bytes())))


@pytest.mark.parametrize("is_deleted", [True, False], ids=["deleted", "overwritten"])
def test_its_file_is_read_again_only_if_it_has_not_changed(start, tmp_path, is_deleted):
    batcher, path = start(), tmp_path / STATE_FILE
    path.unlink() if is_deleted else path.write_bytes(b"\1" * path.stat().st_size)
    batcher.abort(RuntimeError())
    assert cached(batcher, [*SYSTEM, 8]) == len(SYSTEM) * is_deleted
