"""A build names a second model, which is an ordinary build and goes wherever the program goes."""

import json
import shutil

import numpy as np
import pytest

import pipeline
from tests.pipeline.toy import having

SHAPES = "ctx_len=32", "prefill_seq_len=16"
OWNER = "model=llama", "model.use=tests.stages.lib.uses.drafting", *SHAPES
DRAFT = "model=llama", "model.seed=3", "model.layers=1"
ROWS = [[3, 4, 5]]


@pytest.fixture(autouse=True)
def draft(monkeypatch):
    def name(*overrides):
        monkeypatch.setenv("DRAFT", " ".join(overrides))

    name(*DRAFT)
    return name


def test_it_is_an_ordinary_build_that_the_programs_digest_names(build, draft):
    first = build(*OWNER)
    alone = build(*DRAFT, *SHAPES)
    assert having("built", alone) == set()
    assert first.companions["draft"].programs == alone.programs
    assert first.companions["draft"].validation["ok"]
    draft(*DRAFT, "ctx_len=24")
    second = build(*OWNER, "until=compile")
    assert having("built", second) == {"compile"}
    assert second.programs != first.programs and second.onnx_path == first.onnx_path
    with pipeline.load_program(second.programs["lang_qpc_path"]) as program:
        assert (program.ctx_len, program.draft.ctx_len) == (32, 24)


def test_it_travels_in_the_pack(cli, build, tmp_path):
    assert cli("pack", *OWNER, "--out", tmp_path / "out").status == 0
    pack = shutil.move(tmp_path / "out", tmp_path / "moved")
    with (
        pipeline.load_program(pack) as program,
        pipeline.load_program(build(*DRAFT, *SHAPES).programs["lang_qpc_path"]) as alone,
    ):
        assert program.draft.bundle.model.is_relative_to(pack)
        np.testing.assert_array_equal(program.draft.logits(ROWS), alone.logits(ROWS))
        assert not np.allclose(program.logits(ROWS), alone.logits(ROWS))
    (tmp_path / "moved/companions/draft/language/model.onnx.data").unlink()
    with pytest.raises(pipeline.InputError, match=r"companions/draft/.* is missing"):
        pipeline.load_program(pack)


def test_it_is_planned_locked_and_fetched(cli, build, draft, tmp_path):
    lock, remote = tmp_path / "lock", f"cache.remote={tmp_path / 'remote'}"
    assert cli("lock", *OWNER, remote, "--lock-file", lock).status == 0
    (plan,) = cli("plan", *OWNER, "--json").json["builds"]
    assert {step["status"] for step in plan["stages"] + plan["companions"]["draft"]["stages"]} == {"hit"}
    fetched = build(remote, f"cache.dir={tmp_path / 'other'}", locked=lock)
    assert having("built", fetched) | having("built", fetched.companions["draft"]) == set()
    path = fetched.programs["lang_qpc_path"]
    with pipeline.load_program(path):
        assert cli("cache", "gc", "--max-size", "0", f"cache.dir={tmp_path / 'other'}").status == 0
        assert fetched.companions["draft"].onnx_path.is_file()
    draft(*DRAFT, "ctx_len=24")
    with pytest.raises(pipeline.InputError, match=r"companion model 'draft'.*does not match"):
        build(locked=lock)


def test_a_program_whose_companion_failed_validation_is_refused(build, cache_root):
    built = build(*OWNER)
    (record,) = cache_root.rglob(f"{built.companions['draft'].step('compile').digest}.json")
    fields = json.loads(passed := record.read_text())
    fields["verdict"]["ok"] = False
    record.write_text(json.dumps(fields))
    try:
        with pytest.raises(pipeline.ValidationError, match="the verdict on its companion"):
            pipeline.load_program(built.programs["lang_qpc_path"])
    finally:
        record.write_text(passed)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=lama"], "There is no model preset"),
        ([*DRAFT, "hw=ai100"], "cannot set"),
        (["precision=int8"], "must name a model"),
        ([*DRAFT, "model.layers=99"], "model.layers=99"),
        ([*DRAFT, OWNER[1]], "companions of its own"),
    ],
)
def test_its_error_fails_the_build_and_names_it(cli, draft, overrides, message):
    draft(*overrides)
    ran = cli(*OWNER)
    assert ran.status == 2
    assert "The companion model 'draft' cannot be built." in ran.stderr and message in ran.stderr
