"""The settings of speculation, from a build through its pack to what a user is told."""

import json
import shutil

import pytest

import pipeline
from stages.lib.runtime.runners.pages import PageRunner
from stages.lib.runtime.state.cursor import Cursor
from tests.stages.lib.targets.cpu.operators import needs_our_kernels
from tests.support.checkpoints import miniature

pytestmark = needs_our_kernels
LLAMA, HYBRID = ("model=llama", "seq=short"), ("model=falcon_h1", "seq=short")
DRAFTED = (*LLAMA, "speculation.model=llama", "speculation.precision=int8")
REPEATS = {"max_new_tokens": 30, "logit_bias": {7: 100.0}}


def opened(built, **options):
    return pipeline.load_program(built.programs["lang_qpc_path"], **options)


def test_auto_guesses_only_where_validation_has_shown_the_same_bits(build):
    built = build(*LLAMA)
    assert built.validation["same_bits_with_guesses"]
    with (
        opened(built) as auto,
        opened(built, speculation="off") as off,
        opened(built, kernels="stock") as stock,
    ):
        assert (auto.speculation, off.speculation, stock.speculation) == (("lookup",), (), ())
        guessed, plain = (each.generate([[7] * 20], **REPEATS).outputs[0] for each in (auto, off))
    assert guessed == plain
    assert guessed.draft_tokens == guessed.accepted_tokens > 15 and plain.draft_tokens == 0
    with opened(build(*LLAMA, "ctx_len=61", "until=compile")) as unproven:
        assert unproven.speculation == ()


def test_rows_take_lookup_when_it_is_asked_for_and_their_state_can_drop_tokens(build):
    with opened(build(*LLAMA), kernels="stock", speculation="lookup") as program:
        assert program.generate([[7] * 20], **REPEATS).outputs[0].accepted_tokens > 15
    with pytest.raises(pipeline.InputError, match=r"lookup is not supported.*names a speculation.method"):
        opened(build(*HYBRID, "until=compile"), kernels="stock", speculation="lookup")


def test_a_pack_keeps_its_method_and_its_draft(cli, tmp_path):
    assert cli("pack", *DRAFTED, "speculation.method=draft", "--out", tmp_path / "out").status == 0
    pack = shutil.move(tmp_path / "out", tmp_path / "moved")
    for asked, methods in {None: ("draft",), "auto": ("lookup", "draft"), "off": ()}.items():
        with pipeline.load_program(pack, speculation=asked) as program:
            assert program.speculation == methods
    asking = "generate", "--program", pack, "--prompt", "Hello", "--ignore-stop", "--max-new-tokens", "20"
    drafted, plain = cli(*asking, "--json"), cli(*asking, "--json", "speculation.method=off")
    (one,), (other,) = drafted.json["outputs"], plain.json["outputs"]
    assert one["token_ids"] == other["token_ids"]
    assert one["draft_tokens"] >= one["accepted_tokens"] > other["draft_tokens"] == 0
    assert f"{one['accepted_tokens']} of {one['draft_tokens']} guesses accepted" in drafted.stderr
    (timed,) = cli("bench", "--program", pack, "--repeats=1", "--warmup=0", "--json").json["builds"]
    assert timed["bench"]["measurements"][0]["accepted_tokens"] > 0


def test_a_draft_is_built_to_drop_tokens_on_the_stock_operators_if_the_method_is_named(build):
    drafted = *LLAMA, "speculation.model=falcon_h1", "until=compile"
    with opened(build(*drafted, "speculation.method=draft"), kernels="stock") as program:
        assert program.generate([[7] * 20], **REPEATS).outputs[0].draft_tokens
    with pytest.raises(pipeline.InputError, match="not supported for this draft"):
        opened(build(*drafted), kernels="stock", speculation="draft")


def test_a_draft_shares_the_budget_for_state(build):
    built = build(*DRAFTED, "speculation.method=draft")
    sizes = {"state_memory": "8MB", "full_batch_size": 200}
    with opened(built, **sizes) as both, opened(built, speculation="off", **sizes) as one:
        assert both.token_capacity == pytest.approx(one.token_capacity / 2, rel=0.15)
    with pytest.raises(pipeline.InputError, match="The model and its draft share"):
        opened(built, state_memory="2MB")


def test_a_draft_of_another_vocabulary_is_refused(cli, tmp_path):
    folder = miniature("llama", tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    ran = cli(*LLAMA, f"speculation.model={folder}")
    assert ran.status == 2 and "Its vocabulary is not the model's" in ran.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["speculation.method=draft"], "needs a draft"),
        (["speculation.precision=int4"], "needs a draft"),
        (["speculation.method=lokup"], "Did you mean lookup"),
        (["speculation.guesses=9"], "Give 1 to 8"),
        (["speculation.guesses=3", "hw=ai100", "prefill_seq_len=4"], "Give 5 or more"),
        (["speculation.method=lookup", "prefill_seq_len=1"], "prefill_seq_len is 1"),
    ],
)
def test_a_method_that_cannot_be_had_is_refused_by_name(cli, overrides, message):
    ran = cli(*LLAMA, *overrides)
    assert ran.status == 2 and message in ran.stderr


def test_opening_refuses_a_method_that_the_program_lacks(build):
    for method, message in {"draft": "speculation.model=", "fast": "Give one of auto"}.items():
        with pytest.raises(pipeline.InputError, match=message):
            opened(build(*LLAMA), speculation=method)


def test_a_bare_off_in_a_config_file_is_the_method(cli, tmp_path):
    (tmp_path / "config.yaml").write_text("speculation:\n  method: off\n")
    with opened(pipeline.build(*LLAMA, config_dir=tmp_path, config_name="config").builds[0]) as program:
        assert program.speculation == ()


def test_state_that_keeps_wrong_guesses_turns_auto_off_and_fails_a_named_method(build, monkeypatch):
    execute = PageRunner._execute

    def replaying_nothing(self, chunks, wanted):
        cursors = self._allocator.cursors
        cursors[:] = [Cursor._replace(cursor, tentative=0) for cursor in cursors]
        return execute(self, chunks, wanted)

    monkeypatch.setattr(PageRunner, "_execute", replaying_nothing)
    with opened(built := build(*HYBRID, "ctx_len=59")) as program:
        assert program.speculation == () and "auto is off" in built.validation["notes"][-1]
    with pytest.raises(pipeline.ValidationError, match="With guesses, the program's logits"):
        build(*HYBRID, "ctx_len=59", "speculation.method=lookup")
