"""`prefixes=[FILE]`, from the file to the first answer of a fresh server."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline.server.access import Access
from stages.lib.runtime.runners.pages import PageRunner
from stages.lib.targets.cpu.library import choose_kernels
from tests.pipeline.server.qwen import write_checkpoint
from tests.pipeline.server.running import in_thread
from tests.pipeline.test_privacy import pushed_stages
from tests.pipeline.toy import having
from tests.support.adapters import write_adapter
from tests.support.checkpoints import miniature

SMALL = ("prefill_seq_len=16", "ctx_len=256")
LLAMA = ("model=llama", *SMALL)
SYSTEM = {"role": "system", "content": "You answer for Rumpelstiltskin's bookshop. Be brief, and be kind."}
PROMPT = [SYSTEM, {"role": "user", "content": "Where is my order?"}]
PREFIXES = "prefixes=[agent.json]"
further = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.json").write_text(json.dumps([SYSTEM]))


@pytest.fixture
def pack(cli):
    def packed(*overrides, out="pack"):
        ran = cli("pack", *overrides, PREFIXES, "--out", out)
        assert ran.status == 0, ran.stderr
        return Path(out)

    return packed


def first_answer(program):
    """Return how many tokens were cached, once the answer is seen to be the one that is computed whole."""
    first, whole = (
        program.generate(PROMPT, max_new_tokens=8, ignore_stop=True, logprobs=0, reuse_prefix=x).outputs[0]
        for x in (True, False)
    )
    assert (first.token_ids, whole.cached_tokens) == (whole.token_ids, 0)
    margin = 0 if isinstance(program.sequences.runner, PageRunner) else 2e-3  # Only pages give the same bits.
    chosen, expected = ([each.logprob for each in output.logprobs] for output in (first, whole))
    assert chosen == pytest.approx(expected, abs=margin, rel=0)
    return first.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (("model=qwen3_5_moe", "model.layers=3"), "auto"),
        (("model=gemma3_text",), "auto"),
        pytest.param(("model=llama",), "stock", marks=further),
        pytest.param(("model=qwen3_5_moe", "model.layers=3", "mode=disaggregated"), "stock", marks=further),
        pytest.param(("model=gemma3_text", "hw.fp16_kv_cache=true"), "stock", marks=further),
        pytest.param(("model=gpt_oss", "hw.fp16_kv_cache=true", "precision=int4"), "auto", marks=further),
        pytest.param(("model=mamba2",), "auto", marks=further),
        pytest.param(("model=phi3",), "auto", marks=further),
        pytest.param(("model=llama", "speculation.model=llama"), "auto", marks=further),
        pytest.param(("model=smollm2_135m", "precision=int4"), "auto", marks=further),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_a_fresh_program_starts_from_it_whatever_its_sizes(pack, model, kernels):
    folder = pack(*model, *SMALL, f"hw.kernels={kernels}")
    for sizes in ({}, {"ctx_len": 200, "full_batch_size": 3, "threads": 1}):
        with pipeline.load_program(folder, kernels=kernels, **sizes) as program:
            assert first_answer(program) == program.prefixes["agent.json"] > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ("model=llama",),
        pytest.param(("model=qwen3_5_moe", "model.layers=3", "mode=disaggregated"), marks=further),
        pytest.param(("model=qwen3_5_moe", "model.layers=3", "speculation.method=lookup"), marks=further),
    ],
)
def test_a_card_starts_from_it_and_the_host_does_not(pack, sdk, model):
    sdk.plug_in()
    folder = pack(*model, *SMALL, "hw=ai100", f"hw.sdk_root={sdk.root}")
    with pipeline.load_program(folder, sdk_root=str(sdk.root)) as program:
        assert first_answer(program) == program.prefixes["agent.json"]
    with pipeline.load_program(folder) as program:
        assert ("state is from Cloud AI 100" in program.notes[-1], first_answer(program)) == (True, 0)


def test_a_server_shares_it_between_keys_and_salts_and_nothing_else(pack, tmp_path):
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    Path("agent.json").write_text(json.dumps({"model": "tiny", "messages": [SYSTEM], "tools": tools}))
    folder = pack(f"model={write_checkpoint('json', tmp_path)}", "validate.random_weights=true", *SMALL)
    with (
        pipeline.load_program(folder, ctx_len=512) as program,
        in_thread(program, Access(["a", "b"])) as server,
    ):

        def cached(key, **fields):
            body = {"messages": PROMPT, "tools": tools, "max_tokens": 1, **fields}
            status, reply = server.fetch("/v1/chat/completions", body, Authorization=f"Bearer {key}")
            assert status == 200, reply
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        length = program.prefixes["agent.json"]
        assert [cached("a"), cached("b"), cached("b", cache_salt="x")] == [length] * 3
        assert cached("a") > length
        assert cached("a", user="nearly", tools=[*tools, tools[0] | {"function": {"name": "more"}}]) == 0


def test_a_command_that_builds_starts_from_it_and_the_bare_program_does_not(cli, build):
    Path("prompt.json").write_text(json.dumps(PROMPT))
    asking = ("generate", "--messages", "prompt.json", "--max-new-tokens=1", "--json")
    program = build(*LLAMA, PREFIXES).programs["lang_qpc_path"]
    ran = [cli(*asking, *source).json for source in ([*LLAMA, PREFIXES], LLAMA, ["--program", program])]
    assert [each["outputs"][0]["cached_tokens"] > 0 for each in ran] == [True, False, False]
    assert "agent.json" not in json.dumps(ran[2])


@pytest.mark.skipif(not choose_kernels("auto").library, reason="only the stock operators run here")
def test_state_from_other_kernels_is_left_with_a_note(pack):
    with pipeline.load_program(pack(*LLAMA), kernels="stock") as program:
        assert "The prefix agent.json is not used" in program.notes[-1]
        assert (program.prefixes, first_answer(program)) == ({}, 0)


@pytest.mark.slow
def test_state_from_other_weights_is_refused_and_not_used_even_with_new_checksums(pack):
    ours, theirs = pack(*LLAMA), pack(*LLAMA, "model.seed=1", out="theirs")
    shutil.copytree(theirs / "prefixes", ours / "prefixes", dirs_exist_ok=True)
    with pytest.raises(pipeline.InputError, match=r"prefixes/.* does not match its digest"):
        pipeline.load_program(ours)
    names = [line.partition("  ")[2] for line in (ours / "SHA256SUMS").read_text().splitlines()]
    sums = (f"{hashlib.sha256((ours / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    (ours / "SHA256SUMS").write_text("".join(sums))
    with pipeline.load_program(ours) as program:
        assert ("from other weights" in program.notes[-1], first_answer(program)) == (True, 0)


@pytest.mark.slow
def test_a_request_with_an_adapter_never_starts_from_it(pack, tmp_path):
    write_adapter(miniature("llama", tmp_path), "tuned")
    with pipeline.load_program(pack(*LLAMA, "model.adapters={tuned: tuned}")) as program:
        assert program.generate(PROMPT, adapter="tuned", max_new_tokens=1).outputs[0].cached_tokens == 0
        assert first_answer(program) == program.prefixes["agent.json"]


def test_only_a_file_whose_tokens_changed_is_prefilled_again(build):
    def statuses():
        built = build(*LLAMA, "prefixes=[agent.json,other.txt]")
        assert having("built", built) <= {"prefixes"}
        return {step.part: (step.status, step.key) for step in built.stages if step.stage == "prefixes"}

    build(*LLAMA)
    Path("other.txt").write_text("You are a pirate.")
    first = statuses()
    Path("other.txt").write_text("You are a parrot.")
    second = statuses()
    assert second["agent.json"] == ("cached", first["agent.json"][1])
    assert second["other.txt"][1] != first["other.txt"][1]
    Path("agent.json").write_text(json.dumps({"messages": [SYSTEM]}, indent=2))
    assert statuses()["agent.json"][1] == first["agent.json"][1]


def test_it_is_pushed_only_on_request(build, tmp_path):
    given = (*LLAMA, PREFIXES, "until=prefixes", "cache.remote=remote")
    build(*given)
    assert pushed_stages(tmp_path / "remote") == {"load", "transform", "export", "compile_prepare", "compile"}
    build(*given, "cache.push_private=true")
    assert build(*given, "cache.dir=other").step("prefixes").status == "fetched"


@pytest.mark.parametrize(
    ("text", "prefixes", "message"),
    [
        ("", "[absent.json]", "absent.json, which is not a file"),
        ("", "[agent.json,inner/agent.json]", "two files that are named agent.json"),
        ('{"messages": [', "[agent.json]", "not valid JSON"),
        ('{"text": "a"}\n{"text": "b"}', "[agent.json]", "holds 2 records"),
        (json.dumps({"system": "many words " * 300}), "[agent.json]", "Raise ctx_len"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "[agent.json]", "has an image"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_before_any_long_work(cli, text, prefixes, message):
    Path("inner").mkdir()
    for path in ("agent.json", "inner/agent.json"):
        Path(path).write_text(text)
    ran = cli(*LLAMA, f"prefixes={prefixes}", "--force", "export", "--json")
    assert (ran.status, message in ran.stderr) == (2, True), ran.stderr
    assert not [
        x for x in ran.json["builds"][0]["stages"] if (x["stage"], x["status"]) == ("export", "built")
    ]
