"""generate, pack and load_program, with the real stages."""

import json
import shutil

import pytest

import pipeline
from tests.pipeline.toy import having, manifests
from tests.stages.lib.targets.ai100.standin.sdk import StandInSdk

MODEL = ("model=llama", "seq=short")
PROMPT = [5, 6, 7]


def tokens(path):
    with pipeline.load_program(path) as program:
        return program.generate([PROMPT], max_new_tokens=6, ignore_stop=True).outputs[0].token_ids


@pytest.fixture
def own_cache(build, cache_root, tmp_path):
    """A copy of the llama build in another place, and the path of its program there."""
    built = build(*MODEL)
    needs = json.loads((built.step("compile").path / "manifest.json").read_text())["needs"]
    for path in (*(step.path.relative_to(cache_root) for step in built.stages), *needs):
        shutil.copytree(cache_root / path, tmp_path / "cache" / path, dirs_exist_ok=True)
    return tmp_path / "cache", tmp_path / "cache" / built.programs["lang_qpc_path"].relative_to(cache_root)


def test_the_command_a_built_program_a_moved_one_and_a_pack_agree(cli, build, own_cache, tmp_path):
    ran = cli("generate", *MODEL, "--token-ids=5,6,7", "--max-new-tokens=6", "--ignore-stop", "--json")
    assert set(ran.json["metrics"]) == {"ttft_s", "decode_tokens_per_s", "total_tokens_per_s", "e2e_s"}
    assert "random weights" in ran.json["notes"][0]
    assert cli("pack", *MODEL, "--out", tmp_path / "pack").status == 0
    qpc = build(*MODEL).programs["lang_qpc_path"]
    for path in (qpc, str(qpc.parent), own_cache[1], tmp_path / "pack"):
        assert tokens(path) == ran.json["outputs"][0]["token_ids"]


def test_generate_puts_only_the_text_on_stdout(cli):
    arguments = "generate", *MODEL, "--prompt", "hello", "--max-new-tokens=8", "--temperature=1", "--seed=3"
    ran = cli(*arguments)
    assert ran.stdout == cli(*arguments, "--json").json["outputs"][0]["text"] + "\n"
    assert "TTFT" in ran.stderr


def test_the_api_prints_nothing(build, tmp_path, capfd):
    tokens(build(*MODEL, f"cache.dir={tmp_path}").programs["lang_qpc_path"])
    assert capfd.readouterr() == ("", "")


def test_either_of_two_programs_brings_the_other(build):
    programs = build(*MODEL, "mode=disaggregated").programs
    assert tokens(programs["lang_prefill_qpc_path"]) == tokens(build(*MODEL).programs["lang_qpc_path"])


def test_a_prompt_that_is_too_long_is_refused_before_the_long_work(cli, tmp_path):
    ran = cli("generate", "model=llama", "ctx_len=16", f"cache.dir={tmp_path}", "--prompt", "word " * 40)
    assert (ran.status, "more than ctx_len, 16" in ran.stderr) == (2, True)
    assert [path.name.split("-")[0] for path in manifests(tmp_path)] == ["load"]


def test_gc_leaves_an_open_program_alone(cli, own_cache):
    root, qpc = own_cache
    with pipeline.load_program(qpc):
        cli("cache", "gc", "--max-size=0", f"cache.dir={root}")
        assert tokens(qpc)
    cli("cache", "gc", "--max-size=0", f"cache.dir={root}")
    assert manifests(root) == []


def test_a_damaged_program_and_other_folders_are_refused(own_cache, tmp_path):
    _, qpc = own_cache
    (qpc.parents[1] / "model.onnx.data").write_bytes(b"cut")
    with pytest.raises(pipeline.InputError, match="has 3 bytes"):
        pipeline.load_program(qpc)
    with pytest.raises(pipeline.InputError, match="is not a program"):
        pipeline.load_program(tmp_path)


def test_a_machine_without_the_sdk_packs_a_fetched_qpc_and_no_weights(cli, build, tmp_path):
    sdk, shared = StandInSdk(tmp_path / "sdk"), (*MODEL, "hw=ai100", f"cache.remote={tmp_path / 'remote'}")
    compiled = build(*shared, f"hw.sdk_root={sdk.root}")
    version = compiled.provenance["tools"]["sdk"]
    other = *shared, f"hw.sdk_version={version}", f"cache.dir={tmp_path / 'b'}"
    assert having("skipped", build(*other)) == {"export"}
    assert cli("pack", *other, "--out", tmp_path / "pack").status == 0
    assert list(tmp_path.glob("pack/**/programqpc.bin"))
    assert not [*tmp_path.glob("pack/**/*.data"), *tmp_path.glob("b/*/*Wrapper-*/*.data")]
