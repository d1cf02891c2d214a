"""Builds, edits, damage and gc in any order never give a stale result."""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from pipeline.engine.cache.collection import collect
from pipeline.engine.cache.store import Store
from stages.progress import Progress
from tests.pipeline.toy import Toy, artifacts


def own_files(build):
    return {
        (step.stage, name): data
        for step in build.stages
        for name, data in artifacts(step.path).items()
        if "-" not in name  # as in the name of an entry inside it
    }


@pytest.mark.slow
def test_no_sequence_gives_a_stale_result(tmp_path, monkeypatch):
    clean = {}

    class Cache(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.toy = Toy(Path(tempfile.mkdtemp(dir=tmp_path)))
            monkeypatch.setenv("TOY_SCRIPT", str(self.toy.script))

        @initialize()
        def start(self):
            self.edit(b"a")
            self.build(512)

        @rule(ctx_len=st.sampled_from([512, 1024]))
        def build(self, ctx_len):
            asked = self.toy.weights.read_bytes(), ctx_len
            if asked not in clean:
                apart = tempfile.mkdtemp(dir=tmp_path)
                clean[asked] = own_files(self.toy.build(f"ctx_len={ctx_len}", f"cache.dir={apart}"))
            assert own_files(self.toy.build(f"ctx_len={ctx_len}")) == clean[asked]

        @rule(weights=st.sampled_from([b"a", b"b"]))
        def edit(self, weights):
            self.toy.weights.write_bytes(weights)
            os.utime(self.toy.weights, (1, 1))

        @rule(choice=st.integers(0, 999), how=st.sampled_from(["delete", "overwrite", "remove its folder"]))
        def damage(self, choice, how):
            if files := sorted(
                path for path in self.toy.cache.rglob("*") if path.is_file() and path.stat().st_size
            ):
                path = files[choice % len(files)]
                if how == "overwrite":
                    before = path.stat()
                    path.write_bytes(b"x" * before.st_size)
                    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
                elif how == "delete":
                    path.unlink()
                else:
                    shutil.rmtree(path.parent)

        @rule(size=st.sampled_from([None, 0, 700, 1000]))
        def gc(self, size):
            with closing(Store(self.toy.cache, Progress())) as store:
                collect(store, max_size=size, max_age_s=None, dry_run=False)

        def teardown(self):
            self.build(512)

    run_state_machine_as_test(Cache, settings=settings(max_examples=10, stateful_step_count=16))
