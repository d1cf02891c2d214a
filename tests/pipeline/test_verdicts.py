"""No way of building, packing or opening a program gets around what validation found."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.engine.cache.store import Store
from pipeline.programs.provenance import CheckpointIdentity, Provenance
from pipeline.programs.verdicts import RunnerIdentity, Verdict, refuse_if_failed
from stages.lib.models.checkpoints.files import MINIATURE
from stages.lib.runtime.options import RunOptions
from stages.lib.targets import find_target
from stages.lib.targets.ai100.session import CardSession
from stages.lib.uses.generate import short_probe
from stages.lib.uses.generate.comparison import LogitComparison
from tests.support.checkpoints import miniature, read_tensors, resized, write_tensors

SMALL = ("prefill_seq_len=16", "ctx_len=128")
GENERATE = ("generate", "--token-ids=5,6,7", "--max-new-tokens=2", "--json")
needs_our_kernels = pytest.mark.skipif(
    not find_target("cpu").host_kernels(RunOptions()).library,
    reason="this machine runs only the stock operators",
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Verdicts last, so no other test may meet those that these leave."""
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change)` makes our kernels give `change(output)`, and leaves the stock operators alone."""

    def install(change, output="logits"):
        cpu = type(find_target("cpu"))
        open_session = cpu.open_session

        def open_faulty(self, part, options):
            session = open_session(self, part, options)
            run = session.run

            def faulty(*arguments, **keywords):
                return {k: change(x) if k == output else x for k, x in run(*arguments, **keywords).items()}

            if options.kernels != "stock":
                session.run = faulty
            return session

        monkeypatch.setattr(cpu, "open_session", open_faulty)

    return install


@pytest.fixture
def wrong(cli, tmp_path):
    """The overrides of a build that has failed since its model is dead, and its program."""
    (folder := miniature("llama", tmp_path)).joinpath(MINIATURE).unlink()
    ran = cli(f"model={folder}", *SMALL, "--json")
    assert ran.status == 1
    return (f"model={folder}", *SMALL), ran.json["builds"][0]["programs"]["lang_qpc_path"]


@needs_our_kernels
def test_a_pass_on_other_kernels_erases_no_failure(cli, spoil, tmp_path):
    spoil(lambda logits: logits * np.nan)
    model = "model=llama", "precision=int8", *SMALL
    assert cli(*model).status == 1
    ran = cli("pack", *model, "hw.kernels=stock", "--out", tmp_path / "pack")
    assert (ran.status, "failed validation on" in ran.stderr) == (0, True)

    provenance = json.loads((tmp_path / "pack/provenance.json").read_text())
    assert [each["ok"] for each in (provenance["verdict"], *provenance["other_verdicts"])] == [True, False]
    with pytest.raises(
        pipeline.ValidationError, match=r"failed validation on .*our .* kernels.*allow_failed"
    ):
        pipeline.load_program(tmp_path / "pack")
    with pipeline.load_program(tmp_path / "pack", kernels="stock") as program:
        assert any("failed validation on" in note for note in program.notes)


def test_an_overflowing_cache_is_named_and_cannot_be_packed_on_any_kernels(cli, tmp_path):
    folder = resized("llama", tmp_path, num_hidden_layers=1)
    tensors = read_tensors(folder)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e6
    write_tensors(folder, tensors)
    model = f"model={folder}", *SMALL
    for kernels in ("auto", "stock"):
        ran = cli(
            "pack", *model, "hw.fp16_kv_cache=true", f"hw.kernels={kernels}", "--out", tmp_path / "pack"
        )
        assert (ran.status, "hw.fp16_kv_cache=false" in ran.stderr) == (1, True)
    assert cli(*model).status == 0


def test_a_missed_budget_stays_on_record_and_is_no_failure(cli, tmp_path):
    model = "model=llama", "precision=int4", *SMALL
    assert cli(*model, "validate.max_kl=1e-9").status == 1
    assert cli(*GENERATE, *model, "until=compile").status == 0
    ran = cli("pack", *model, "--out", tmp_path / "pack", "--json")
    provenance = ran.json["builds"][0]["provenance"]
    assert provenance["verdict"]["ok"] and not provenance["other_verdicts"]
    assert [each["max_kl"] for each in provenance["missed_budgets"]] == [1e-9]
    assert "past the budget of 1e-09" in cli(*GENERATE, "--program", tmp_path / "pack").stderr


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "bench", "evaluate"])
def test_every_command_refuses_a_program_that_failed(cli, wrong, tmp_path, command):
    overrides, path = wrong
    (text := tmp_path / "text.txt").write_text("Some words to score.")
    flags = {"generate": ["--token-ids=5"], "serve": ["--port=0"], "evaluate": [f"evaluate.data={text}"]}
    until = "until=evaluate" if command == "evaluate" else "until=compile"
    for source in (["--program", path], [*overrides, until]):
        ran = cli(command, *source, *flags.get(command, ()))
        assert ran.status == 1
        assert "failed validation" in ran.stderr


def test_whoever_insists_can_run_a_program_that_failed_and_is_told(cli, spoil):
    spoil(np.negative)
    model = "model=llama", "precision=int8", *SMALL
    path = cli(*model, "--json").json["builds"][0]["programs"]["lang_qpc_path"]
    for source in (model, [*model, "until=compile"], ["--program", path]):
        assert cli(*GENERATE, *source).status == 1
        ran = cli(*GENERATE, *source, "--allow-failed")
        assert ran.status == 0 and "failed validation" in " ".join(ran.json["notes"])
    assert cli("bench", *model, "--allow-failed", "--repeats=1", "--warmup=0").status == 0
    with pipeline.load_program(path, allow_failed=True) as program:
        assert "failed validation" in " ".join(program.notes)


def test_a_program_that_never_passed_is_refused_on_other_kernels_too(cli, wrong):
    overrides, path = wrong
    with pytest.raises(pipeline.ValidationError, match="no better than chance"):
        pipeline.load_program(path, kernels="stock")
    assert "failed validation" in cli(*overrides, "until=compile").stdout


def test_the_warning_of_a_build_is_shown_wherever_its_program_is_opened(cli, tmp_path):
    folder = resized("llama", tmp_path, num_hidden_layers=2, tie_word_embeddings=False)
    tensors = read_tensors(folder)
    tensors["lm_head.weight"] *= 30
    write_tensors(folder, tensors)
    model = f"model={folder}", "precision=int4", "ctx_len=32"
    assert cli("pack", *model, "--out", tmp_path / "pack").status == 0
    for source in (model, [*model, "until=compile"], ["--program", tmp_path / "pack"]):
        assert "past the default budget" in cli(*GENERATE, *source).stderr

    class Listener(pipeline.Progress):
        def note(self, message):
            heard.append(message)

    heard = []
    pipeline.load_program(tmp_path / "pack", progress=Listener()).close()
    assert "past the default budget" in " ".join(heard)


@needs_our_kernels
@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize(
    "change",
    [lambda x: x * np.nan, lambda x: np.roll(x, 1, -1), lambda x: 0.7 * x],
    ids=["not finite", "shifted", "scaled"],
)
def test_kernels_that_err_are_found_at_a_packs_first_load(cli, spoil, tmp_path, precision, change):
    pack = tmp_path / "pack"
    assert (
        cli("pack", "model=llama", f"precision={precision}", *SMALL, "hw.kernels=stock", "--out", pack).status
        == 0
    )
    spoil(change)
    for _ in range(2):
        with pytest.raises(pipeline.ValidationError, match=r"wrong on .*our .* kernels.* short probe"):
            pipeline.load_program(pack)
    with pipeline.load_program(pack, allow_failed=True) as program:
        assert "short probe" in " ".join(program.notes)
    pipeline.load_program(pack, kernels="stock").close()


@needs_our_kernels
def test_a_tower_that_errs_is_found_too(cli, spoil, tmp_path, monkeypatch):
    model = "model=qwen3_vl", "model.layers=1", "image_sizes=[[64,96]]", *SMALL
    assert cli("pack", *model, "hw.kernels=stock", "--out", tmp_path / "pack").status == 0
    with pipeline.load_program(tmp_path / "pack") as program:
        program.generate("What?", images=[Image.linear_gradient("L").resize((96, 64))], max_new_tokens=1)
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "another machine"))
    spoil(np.negative, "vision_embeds")
    with pytest.raises(pipeline.ValidationError, match="image features"):
        pipeline.load_program(tmp_path / "pack")


@needs_our_kernels
def test_only_the_first_load_on_a_new_runner_runs_the_probe(cli, tmp_path, monkeypatch):
    check, checked = short_probe.check_program, []

    def counted(path, program, *others):
        checked.append(program.runner)
        return check(path, program, *others)

    monkeypatch.setattr(short_probe, "check_program", counted)
    ran = cli("pack", "model=llama", "precision=int4", *SMALL, "--out", tmp_path / "pack", "--json")
    for path in (tmp_path / "pack", ran.json["builds"][0]["programs"]["lang_qpc_path"]):
        checked.clear()
        for kernels in ("auto", "stock", "stock", "auto"):
            pipeline.load_program(path, kernels=kernels).close()
        assert len(checked) == 1 and "stock" in checked[0]


def test_a_card_is_checked_at_the_first_load_of_a_pack_that_was_validated_without_one(
    cli, sdk, tmp_path, monkeypatch
):
    pack = tmp_path / "pack"
    assert cli("pack", "model=llama", "hw=ai100", *SMALL, "--out", pack).status == 0
    pipeline.load_program(pack).close()
    subprocess.run([pack / "compile.sh", sdk.root], cwd=pack.parent, check=True)
    sdk.plug_in()
    run = CardSession.run
    monkeypatch.setattr(CardSession, "run", lambda *given, **more: {"logits": -run(*given, **more)["logits"]})
    with pytest.raises(pipeline.ValidationError, match="wrong on Cloud AI 100"):
        pipeline.load_program(pack, sdk_root=str(sdk.root))


def verdict(ok, runner="ONNX Runtime 1.32.0 with ours", covered=("decode steps",), failure="program"):
    report = {"ok": ok, "runner": runner, "covered": list(covered), "failure": None if ok else failure}
    return Verdict.of(report, "Right." if ok else "Wrong.", "0.3.0")


@pytest.mark.parametrize(
    ("failure", "later", "is_fresh", "stands"),
    [
        (verdict(False), verdict(True), True, False),
        (verdict(False), verdict(True, "ONNX Runtime 1.33.1 with ours"), True, False),
        (verdict(False), verdict(True), False, True),
        (verdict(False, failure="chance"), verdict(True), False, False),
        (verdict(False, covered=["decode steps", "a far boundary"]), verdict(True), True, True),
        (verdict(False), verdict(True, "ONNX Runtime 1.32.0 with others"), True, True),
    ],
    ids=["again", "upgraded", "cached", "accepted", "tried less", "elsewhere"],
)
def test_a_failure_gives_way_only_to_a_pass_that_answers_it(failure, later, is_fresh, stands):
    provenance = Provenance(CheckpointIdentity("x", None, {}), {}, {}, failure)
    provenance = Provenance.parse(provenance.with_verdict(later, is_fresh=is_fresh).encode())
    assert provenance.verdicts == ((later, failure) if stands else (later,))
    if stands:
        with pytest.raises(pipeline.ValidationError, match=r"Wrong\."):
            refuse_if_failed(provenance.verdicts, replace(failure.runner, version="0.4.0"), "")
    else:
        refuse_if_failed(provenance.verdicts, RunnerIdentity("anything"), "")


@needs_our_kernels
def test_a_pass_says_nothing_of_kernels_that_have_changed_since(cli, spoil, monkeypatch):
    model = "model=llama", "precision=int8", *SMALL
    assert cli(*model).status == 0
    kernels = find_target("cpu").host_kernels(RunOptions())
    changed = replace(kernels, library=kernels.library.with_stem("of other sources"))
    monkeypatch.setattr(type(find_target("cpu")), "host_kernels", lambda *_: changed)
    spoil(np.negative)
    assert cli(*GENERATE, *model).status == 1


def test_a_sweep_that_is_interrupted_keeps_the_verdicts_that_it_had_reached(cli, tmp_path, monkeypatch):
    (folder := miniature("llama", tmp_path)).joinpath(MINIATURE).unlink()
    compare, compared = LogitComparison.compare, []

    def interrupted_the_second_time(self):
        if compared:
            raise KeyboardInterrupt
        compared.append(self)
        return compare(self)

    monkeypatch.setattr(LogitComparison, "compare", interrupted_the_second_time)
    assert cli("-m", f"model={folder}", "prefill_seq_len=16", "ctx_len=64,128").status == 130
    said = ""
    for parts in (tmp_path / "cache").rglob("parts.json"):
        said += cli(*GENERATE, "--program", parts.parent).stderr
    assert "failed validation" in said and "has not been validated" in said

    shutil.rmtree(
        Store(tmp_path / "cache", pipeline.Progress()).provenance
    )  # A killed build records nothing.
    assert "has not been validated" in cli(*GENERATE, "--program", parts.parent).stderr
