"""A token's logits are the same to the last bit, however a paged graph is given its sequence."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.ir import paging
from stages.lib.ir.interface import SEQUENCE_LENGTHS
from stages.lib.ir.paging import PAGE_TOKENS, SpanRow
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.parts import MOST_TENTATIVE
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.target import TARGET
from tests.stages.lib.targets.cpu.operators import THREADS, each_instruction_set

SEQUENCES, LENGTH, VOCABULARY = 3, 150, 200
LISTED = -(-LENGTH // PAGE_TOKENS)
PROGRAMS = [
    *(f"qwen3_5_moe model.vision=false precision={precision}" for precision in ("fp32", "int8", "int4")),
    "falcon_h1 precision=int8",
    "gemma2 precision=int4 hw.fp16_kv_cache=true",
    "gpt2",
    "gpt_oss precision=int4",
    "llama4_text precision=int8",
    "mamba2",
    "mixtral",
    "nemotron_h precision=int4",
    "phi3",
]


@dataclass
class Sequence:
    ids: np.ndarray
    state: int
    pages: np.ndarray
    length: int = 0
    replayed: int = 0
    logits: dict = field(default_factory=dict)


class Driver:
    """Runs spans over pools that start full of NaN."""

    def __init__(self, session, spec):
        self.session = session
        self.has_planes = any(p.name == "position_ids" and len(p.shape) == 3 for p in spec.interface.inputs)
        self.pools = {p.name: np.full((SEQUENCES * LISTED, p.width), np.nan, p.dtype) for p in session.pools}

    def run(self, work, wanted):
        """Take a sequence, its ids and its tentative tokens for each span, and return the wanted logits."""
        spans, first = [], 0
        for own, ids, tentative in work:
            spans.append(SpanRow(first, len(ids), own.length, own.state, own.replayed, tentative))
            first += len(ids)
        positions = np.concatenate([span.position + np.arange(span.count) for span in spans])[None]
        feeds = {
            "input_ids": np.concatenate([ids for _, ids, _ in work])[None],
            "position_ids": np.stack([positions] * 4) if self.has_planes else positions,
            SEQUENCE_LENGTHS: np.full_like(positions, LENGTH),
            paging.SPANS: np.array(spans),
            paging.LOGIT_TOKENS: wanted,
        }
        for pool in (pool for pool in self.session.pools if pool.kind != "recurrent"):
            feeds[pool.table] = table = np.stack([own.pages for own, *_ in work])
            for pages, span in zip(table, spans, strict=True):
                pages[: max(span.position + 1 - (pool.window or LENGTH), 0) // PAGE_TOKENS] = -1
        return self.session.run(feeds | self.pools)["logits"][0].copy()

    def share_prefix(self, source, target):
        """Start the target from all of the source's tokens: share whole pages, and copy the rest."""
        whole = source.length // PAGE_TOKENS
        target.pages[:whole] = source.pages[:whole]
        for pool in self.session.pools:
            entries = self.pools[pool.name]
            if pool.kind == "recurrent":
                entries[target.state] = entries[source.state]
            else:
                entries[target.pages[whole]] = entries[source.pages[whole]]
        target.length, target.replayed = source.length, source.replayed


def run_at_random(driver, random, sequences, shared):
    """Run the sequences in random cuts and company, with wrong guesses that are dropped again."""
    first, second, *_ = sequences
    while waiting := [own for own in sequences if own.length < LENGTH and (own is not second or own.length)]:
        work, kept = [], []
        for own in random.permutation(waiting)[: random.integers(1, SEQUENCES + 1)]:
            end = shared if own is first and own.length < shared else LENGTH
            count = min(random.choice([1, 1, 2, 5, 33, 70]), end - own.length)
            tentative = random.integers(min(count, MOST_TENTATIVE) + 1)
            kept.append(count - random.integers(tentative + 1))
            ids = own.ids[own.length : own.length + count].copy()
            ids[kept[-1] :] = random.integers(VOCABULARY)
            work.append((own, ids, tentative))
        places = [
            (own, own.length + at if at < keep else None)
            for (own, ids, _), keep in zip(work, kept, strict=True)
            for at in range(len(ids))
        ]
        wanted = np.flatnonzero(random.random(len(places)) < random.choice([0, 0.3, 1]))
        for token, logits in zip(wanted, driver.run(work, wanted), strict=True):
            if places[token][1] is not None:
                places[token][0].logits[places[token][1]] = logits
        for (own, ids, tentative), keep in zip(work, kept, strict=True):
            own.length, own.replayed = own.length + keep, tentative - (len(ids) - keep)
        if first.length == shared and not second.length:
            driver.share_prefix(first, second)


@each_instruction_set
@pytest.mark.parametrize("program", PROGRAMS)
def test_logits_do_not_depend_on_how_a_sequence_is_run(build, instruction_set, program):
    built = build(*f"model={program} seq=short until=compile".split())
    part = PartFiles.at(built.programs["lang_qpc_path"].parent)
    check_same_bits(
        part, instruction_set, threads=THREADS[PROGRAMS.index(program) % len(THREADS)], examples=3
    )


def check_same_bits(part, kernels, threads, examples):
    spec = ProgramSpec.read(part.folder)
    one, several = (TARGET.open_session(part, RunOptions(threads=n, kernels=kernels)) for n in (1, threads))

    @settings(max_examples=examples)
    @given(st.integers(0, 2**32), st.integers(1, LENGTH - 1))
    def check(seed, shared):
        random = np.random.default_rng(seed)
        ids = random.integers(VOCABULARY, size=(SEQUENCES, LENGTH))
        ids[1, :shared] = ids[0, :shared]
        pages = random.permutation(SEQUENCES * LISTED).reshape(SEQUENCES, LISTED)
        sequences = [Sequence(*own) for own in zip(ids, random.permutation(SEQUENCES), pages, strict=True)]
        run_at_random(Driver(several, spec), random, sequences, shared)
        assert any(own.logits for own in sequences)
        for own in sequences:
            whole = Sequence(own.ids, 0, np.arange(LISTED)), own.ids, 0
            expected = Driver(one, spec).run([whole], np.arange(LENGTH))
            assert np.isfinite(expected).all()
            np.testing.assert_equal(own.logits, {position: expected[position] for position in own.logits})

    with closing(one), closing(several):
        check()
