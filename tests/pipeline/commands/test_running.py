"""generate, chat, bench and evaluate, on a pack and on a program in the cache."""

import io
import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

import pipeline
from tests.support import tokenizer_layouts
from tests.support.checkpoints import resized

SMALL = ("prefill_seq_len=16", "ctx_len=256")
SETTINGS = {"eos_token_id": 505, "repetition_penalty": 1.5}
TEMPLATE = (
    "{{ tools | tojson }}{{ enable_thinking is false }}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% endfor %}<|im_start|>"
)
HEAVY = {"torch", "transformers", "onnx_ir", "hydra", "omegaconf", "rich", "huggingface_hub", "PIL"}
"""onnx itself is not among these, since the graph is edited with it to call our kernels."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = resized("llama", tmp_path_factory.mktemp("checkpoint"), num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps(SETTINGS))
    return tokenizer_layouts.configure(folder, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def pack(cli, checkpoint):
    assert cli("pack", f"model={checkpoint}", *SMALL, "--out", checkpoint.parent / "pack").status == 0
    return checkpoint.parent / "pack"


@pytest.fixture
def generate(cli, pack):
    """Gives the one output of `generate` on the pack."""

    def run(*words):
        ran = cli("generate", "--program", pack, "--max-new-tokens", 6, "--json", *words)
        assert ran.status == 0, ran.stderr
        return ran.json["outputs"][0]

    return run


def answer(pack, prompt, **options):
    with pipeline.load_program(pack) as program:
        return program.generate(prompt, **{"max_new_tokens": 6} | options).outputs[0]


def test_a_pack_and_a_programs_folder_answer_as_the_build_does(cli, checkpoint, pack, build):
    words = ("generate", "--prompt", "Hi", "--max-new-tokens", 6, "--json", "hw.threads=1")
    built = cli(*words, f"model={checkpoint}", *SMALL).json
    for path in (pack, build(f"model={checkpoint}", *SMALL).programs["lang_qpc_path"]):
        given = cli(*words, "--program", path).json
        assert (given["outputs"], given["notes"]) == (built["outputs"], built["notes"])
        assert given["provenance"]["verdict"]["ok"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batch_size=2"], "cannot take batch_size. It takes hw.threads"),
        (["ctx_len=0"], "ctx_len is 0"),
        (["ctx_len=1000000"], "but this model supports"),
        (["hw.state_memory=lots"], "hw.state_memory: Cannot read the size"),
        (["hw.state_memory=1kB"], "The state of one request"),
        (["hw=ai100"], "cannot take hw"),
        (["hw.threads=0"], "hw.threads is 0"),
        (["--force", "export"], "--force is for a build"),
        (["--program", "nowhere"], "is not a program"),
        (["--prompt-file", "nowhere"], "Cannot read nowhere"),
        (["--messages", __file__], "is not valid JSON"),
        (["--template-arg", "enable_thinking"], "like enable_thinking=false"),
        (["--system", "Be brief.", "--no-chat"], "Leave out --no-chat"),
        (["--top-k", "-1"], "top_k is -1"),
    ],
)
def test_bad_input_gets_one_message(cli, pack, words, message):
    ran = cli("generate", "--program", pack, "--prompt", "Hi", *words)
    assert (ran.status, ran.stdout) == (2, "")
    assert message in ran.stderr.splitlines()[-1]


def test_a_conversation_reaches_the_model_as_transformers_renders_it(generate, checkpoint, pack, tmp_path):
    turns = [{"role": role, "content": f"The {role}"} for role in ("system", "user", "assistant", "user")]
    tools = [{"type": "function", "function": {"name": "f"}}]
    ids = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(turns, tools, enable_thinking=False)
    expected = answer(pack, [ids["input_ids"]], logprobs=0)
    (tmp_path / "turns.json").write_text(json.dumps(turns[1:]), "utf-8-sig")
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    output = generate(
        *("--messages", tmp_path / "turns.json", "--tools", tmp_path / "tools.json", "--logprobs", 0),
        *("--system", "The system", "--template-arg", "enable_thinking=False"),
    )
    assert [each["logprob"] for each in output["logprobs"]] == [each.logprob for each in expected.logprobs]
    options = {"tools": tools, "template_arguments": {"enable_thinking": False}, "logprobs": 0}
    assert answer(pack, turns, **options) == expected


def test_a_mistyped_template_argument_gets_a_note(cli, pack):
    ran = cli(
        "generate", "--program", pack, "--prompt=Hi", "--max-new-tokens=1", "--template-arg=thinks=false"
    )
    assert "Note: The checkpoint's chat template ignores the argument thinks." in ran.stderr


def test_one_message_is_one_conversation(pack):
    with pipeline.load_program(pack) as program:
        outputs = program.generate({"role": "user", "content": "Hi"}, max_new_tokens=6).outputs
    assert outputs == [answer(pack, "Hi")]


def test_each_sampling_flag_reaches_the_sampler(generate, pack):
    plain = answer(pack, "Hi", temperature=0.7, max_new_tokens=40)
    options = {"top_k": 2, "top_p": 0.1, "min_p": 0.9, "seed": 1, "stop": plain.text[3:5]}
    options |= {"repetition_penalty": 0.1, "presence_penalty": -9.0, "frequency_penalty": -9.0}
    for name, value in options.items():
        flags = (f"--{name.replace('_', '-')}={value}", "--temperature", 0.7, "--max-new-tokens", 40)
        expected = answer(pack, "Hi", temperature=0.7, max_new_tokens=40, **{name: value})
        assert generate("--prompt", "Hi", *flags)["token_ids"] == expected.token_ids != plain.token_ids


def test_the_generation_settings_are_packed_and_applied_unless_turned_off(cli, generate, pack):
    assert json.loads((pack / "model/generation_config.json").read_text()) == SETTINGS
    words = ("--prompt", "Hi", "--max-new-tokens", 100, "--ignore-stop")
    applied = generate(*words)
    assert applied == generate(*words, "--checkpoint-settings")
    assert applied == generate(*words, "--no-checkpoint-settings", "--repetition-penalty", 1.5)
    assert applied != generate(*words, "--no-checkpoint-settings")


def test_a_prompt_comes_from_a_file_or_stdin_and_a_dash_gets_a_hint(
    cli, generate, pack, tmp_path, monkeypatch
):
    (tmp_path / "prompt.txt").write_text("Grüß\ndich", "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffGrüß\ndich".encode())))
    expected = generate("--prompt", "Grüß\ndich")
    assert generate("--prompt-file", "-") == generate("--prompt-file", tmp_path / "prompt.txt") == expected
    assert "--prompt-file -" in cli("generate", "--program", pack, "--prompt", "-").stderr


def test_the_stream_and_the_text_agree_where_the_limit_cuts_a_character(pack):
    with pipeline.load_program(pack) as program:
        first = program.codec.encode("\N{SNOWMAN}")[0]
        pieces, bias = [], {first: 1e9}
        generation = program.generate(
            "Hi", max_new_tokens=1, logit_bias=bias, on_text=lambda *x: pieces.append(x)
        )
    assert pieces == [(0, generation.outputs[0].text)] == [(0, "\N{REPLACEMENT CHARACTER}")]


def test_log_probabilities_are_shown_under_the_answer(cli, pack):
    ran = cli("generate", "--program", pack, "--prompt", "Hi", "--max-new-tokens", 1, "--logprobs", 2)
    (token,) = answer(pack, "Hi", max_new_tokens=1, logprobs=2).logprobs
    assert all(f"{logprob:.3f}" in ran.stdout.splitlines()[-1] for _, logprob in token.top)


@pytest.mark.parametrize("command", ["build", "bench", "generate", "pack", "chat", "cache"])
def test_help_lists_a_sweep_only_where_it_works(cli, command):
    assert ("--multirun" in cli(command, "--help").stdout) == (command in ("build", "bench", "pack"))


def test_weights_behind_a_symbolic_link_are_named(pack, tmp_path):
    weights = shutil.copytree(pack, tmp_path / "pack") / "language/model.onnx.data"
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    with pytest.raises(pipeline.InputError, match=r"model\.onnx\.data is a symbolic link.*cp -rL"):
        pipeline.load_program(tmp_path / "pack")


def test_chat_answers_each_line_with_the_history_before_it(cli, pack, tmp_path, monkeypatch):
    def chat(typed, *words):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return cli("chat", "--program", pack, "--max-new-tokens", 6, *words)

    turns = [{"role": "system", "content": "Be brief."}]
    for role, text in (("user", "One\ntwo"), ("tool", "7"), ("user", "/usr is what?")):
        turns.append({"role": role, "content": text})
        turns.append({"role": "assistant", "content": answer(pack, turns).text})
    saved = tmp_path / "saved.json"
    ran = chat(
        f"Lost\n/clear\n\nOne\\\ntwo\n/tool 7\n/save {saved}\n/exit\nUnread\n", "--system", "Be brief."
    )
    assert ran.status == 0 and ran.stdout.endswith(f"{turns[2]['content']}\n{turns[4]['content']}\n")
    assert chat("/usr is what?", "--messages", saved, "--json").json["messages"] == turns
    ran = chat("long " * 200 + "\nHi\n")
    assert (ran.status, ran.stdout, "more than ctx_len" in ran.stderr) == (2, "", True)


def test_at_a_terminal_ctrl_c_stops_the_answer_and_a_bad_turn_is_dropped(cli, pack, monkeypatch):
    say, said, usual = pipeline.cli.console.Console.say, [], signal.getsignal(signal.SIGINT)

    def interrupting(console, text="", end="\n"):
        say(console, text, end)
        said.append(text)
        if len(said) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(pipeline.cli.console.Console, "say", interrupting)
    ours, theirs = pty.openpty()
    os.write(ours, b"Hi\n/image nowhere.png\nAgain\n\x04")
    with os.fdopen(theirs) as terminal, os.fdopen(ours):
        monkeypatch.setattr(sys, "stdin", terminal)
        ran = cli("chat", "--program", pack, "--max-new-tokens", 20, "--json")
    assert [turn["content"] for turn in ran.json["messages"][:3]] == ["Hi", "".join(said[:2]), "Again"]
    assert (ran.status, "nowhere.png" in ran.stderr) == (0, True)
    assert signal.getsignal(signal.SIGINT) is usual


def test_bench_times_a_pack(cli, pack, tmp_path):
    ran = cli(
        "bench", "--program", pack, "--repeats=1", "--warmup=0", "--json", "--report", tmp_path / "r.html"
    )
    short, full = ran.json["builds"][0]["bench"]["measurements"]
    assert (short["prompt_tokens"], full["prompt_tokens"] + full["new_tokens"]) == (32, 256)
    assert "bench --program" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("hw", ["cpu", pytest.param("ai100", marks=pytest.mark.slow)])
def test_a_pack_has_the_perplexity_of_its_build(cli, checkpoint, hw, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("A build system skips what it has done before.\n" * 4)
    model, data = (f"model={checkpoint}", f"hw={hw}", *SMALL), f"evaluate.data={notes}"
    assert cli("pack", *model, "--out", tmp_path / "pack").status == 0
    built = cli("evaluate", *model, data, "--json").json["builds"][0]["evaluation"]
    words = ("evaluate", "--program", tmp_path / "pack", data)
    ran = cli(*words, "--json", *(f"--report={tmp_path}/r.{kind}" for kind in ("html", "csv")))
    given = ran.json["builds"][0]["evaluation"]
    assert (given["perplexity"], given["runner"], given["kl"]) == (built["perplexity"], built["runner"], None)
    assert "not measured" in ran.stderr
    assert [cli(*words, f"evaluate.{key}=1").status for key in ("max_perplexity", "max_kl")] == [1, 2]


@pytest.mark.parametrize("is_given", [True, False])
def test_a_text_prompt_imports_nothing_heavy(checkpoint, pack, is_given):
    source = ["--program", pack] if is_given else [f"model={checkpoint}", *SMALL]
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "generate", "--prompt", "Hi", *source]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & HEAVY
    assert ("pipeline.building.workspace" in imported) != is_given


def test_chat_samples_as_the_checkpoint_says_under_its_own_flags(cli, pack, monkeypatch):
    def chat(*words):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        return cli("chat", "--program", pack, "--max-new-tokens", 6, "--json", *words).json["messages"][-1]

    settings = {"do_sample": True, "temperature": 9.0, "top_k": 20}
    monkeypatch.setattr("stages.lib.runtime.program.read_generation_config", lambda _: settings)
    sampled, greedy = answer(pack, "Hi", temperature=9.0, top_k=20).text, answer(pack, "Hi").text
    assert chat()["content"] == sampled != greedy
    assert chat("--temperature", 0)["content"] == chat("--no-checkpoint-settings")["content"] == greedy
