"""`python -m pipeline serve`, as a process of its own."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPException

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.packs import write_pack
from pipeline.programs import find_program
from stages.progress import Progress
from tests.pipeline.server.running import PATIENCE_S, as_command, wait_until
from tests.pipeline.server.soak import soak

TURNS = [
    ["Name a colour.", "Another one."],
    ["What is 2 + 3?", "And twice that?", "Thanks!"],
    ["Say hello in French.", "Now in Japanese."],
    ["Who wrote Hamlet?", "When?"],
    ["Name a fruit.", "Is it sweet?"],
]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port=70000"], "--port is 70000"),
        (["--host="], "--host is empty"),
        (["--api-key="], "API key is empty"),
        (["--max-queue=-1"], "--max-queue is -1"),
        (["--port={busy}"], "Change --host or --port"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_built(cli, tmp_path, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.format(busy=busy.getsockname()[1]) for flag in flags]
        ran = cli("serve", "model=llama", f"cache.dir={tmp_path / 'cache'}", "--port=0", *flags)
    assert (ran.status, words in ran.stderr, (tmp_path / "cache").exists()) == (2, True, False)


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.slow
def test_ai100_without_a_card_says_so_and_sigterm_lets_a_request_finish(
    build, checkpoint, tmp_path, monkeypatch
):
    overrides = [f"model={checkpoint('json')}", "hw=ai100", "ctx_len=256", "until=compile"]
    build(*overrides)
    monkeypatch.setenv("PIPELINE_API_KEY", "open-sesame")
    body = json.dumps({"model": "mine", "prompt": "my secret", "max_tokens": 20, "ignore_eos": True}).encode()
    with (
        (tmp_path / "log").open("w+") as log,
        as_command("serve", *overrides, "--model-name=mine", stderr=log) as server,
    ):
        assert "on the CPU, not a card" in server.banner
        assert "not a card" in server.fetch("/health")[1]["runner"]
        assert server.fetch("/v1/models")[0] == 401
        server.key = "open-sesame"
        # These requests run for as long as their last byte is held back.
        first, second = (
            server.send("/v1/completions", body[:-1], **{"Content-Length": len(body)}) for _ in "12"
        )
        server.fetch("/health")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server))
        first.send(body[-1:])
        assert json.load(first.getresponse())["usage"]["completion_tokens"] == 20

        assert server.process.poll() is None
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises((HTTPException, ConnectionError)):
            second.getresponse()
        assert server.process.wait(PATIENCE_S) == 0
        said = server.process.stdout.read() + (tmp_path / "log").read_text()
    assert [word for word in ("secret", "sesame", "Traceback") if word in said] == []


@pytest.mark.slow
def test_five_clients_of_a_smollm2_pack_get_what_transformers_gives(build, cli, tmp_path):
    # `pack` would first validate the build, which takes longer than all the rest.
    settings = ["full_batch_size=2", "ctx_len=256", "until=compile", f"cache.dir={tmp_path / 'cache'}"]
    built = build("model=smollm2_135m", *settings).step("compile", "lang")
    with ExitStack() as locks:
        stored = find_program(built.path, locks, Progress())
        write_pack(stored.bundle, stored.provenance, tmp_path / "pack", Progress())
    shutil.rmtree(tmp_path / "cache")
    source = cli("model=smollm2_135m", "--cfg", "job", "--json").json["configs"][0]["model"]

    def converse(number):
        messages, answers = [], []
        for question in TURNS[number]:
            messages.append({"role": "user", "content": question})
            fields = {"model": source["source"], "messages": messages, "temperature": 0, "max_tokens": 12}
            if number % 2:
                answer = server.client.chat.completions.create(**fields)
            else:
                with server.client.chat.completions.stream(
                    **fields, stream_options={"include_usage": True}
                ) as stream:
                    answer = stream.until_done().current_completion_snapshot
            answers.append((list(messages), answer))
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        assert answer.usage.prompt_tokens_details.cached_tokens >= answers[-2][1].usage.prompt_tokens
        return answers

    with (
        as_command("serve", "--program", tmp_path / "pack", "hw.threads=1") as server,
        ThreadPoolExecutor(5) as clients,
    ):
        turns = [turn for answers in clients.map(converse, range(5)) for turn in answers]

    pinned = {"pretrained_model_name_or_path": source["source"], "revision": source["revision"]}
    tokenizer = AutoTokenizer.from_pretrained(**pinned, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [messages for messages, _ in turns], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(**pinned, dtype=torch.float32)
    rows = model.generate(**prompts, max_new_tokens=12, do_sample=False)[:, -12:].tolist()
    for (_, answer), row, mask in zip(turns, rows, prompts["attention_mask"], strict=True):
        stopped = tokenizer.eos_token_id in row
        new = row[: row.index(tokenizer.eos_token_id) + 1] if stopped else row
        assert answer.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
        assert answer.choices[0].finish_reason == ("stop" if stopped else "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (mask.sum(), len(new))


def test_a_short_soak_loses_no_slot(server):
    outcomes = soak(server, requests=60, seed=0)
    assert outcomes.keys() == {"answered", "dropped", "refused"}
