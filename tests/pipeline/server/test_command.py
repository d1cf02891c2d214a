"""`python -m pipeline serve`, as a process of its own."""

import json
import signal
import socket
import sys
from http.client import HTTPException

import pytest

from tests.pipeline.server import hostile
from tests.pipeline.server.qwen import write_checkpoint
from tests.pipeline.server.running import PATIENCE_S, as_command, raw_request, wait_until
from tests.pipeline.server.soak import soak

ONLY_IN_THE_SOAK = ("many large bodies", "bodies that never come", "chunks of one byte")
"""These take seconds each."""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port=70000"], "--port is 70000"),
        (["--host="], "--host is empty"),
        (["--api-key="], "API key is empty"),
        (["--api-key=a", "--api-key= "], "API key is empty"),
        (["--host=0.0.0.0"], "Set PIPELINE_API_KEY, or add --allow-no-key"),
        (["--allow-host=example.com:80"], "a name with no port"),
        (["--allow-origin=example.com"], "such as https://example.com"),
        (["--client-timeout-s=0"], "--client-timeout-s is 0"),
        (["--max-queue=-1"], "--max-queue is -1"),
        (["--port={busy}"], "Change --host or --port"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_built(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.delenv("PIPELINE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.format(busy=busy.getsockname()[1]) for flag in flags]
        ran = cli("serve", "model=llama", f"cache.dir={tmp_path / 'cache'}", "--port=0", *flags)
    assert (ran.status, words in ran.stderr, (tmp_path / "cache").exists()) == (2, True, False)


@pytest.mark.parametrize("flag", ["--allow-no-key", "--api-key=a"])
def test_a_key_or_a_flag_lets_a_server_face_the_network(cli, tmp_path, flag):
    """The program is missing, so the command ends after that check and before it listens."""
    ran = cli("serve", "--host=0.0.0.0", "--port=0", flag, "--program", tmp_path / "absent")
    assert (ran.status, "absent" in ran.stderr, "--allow-no-key" in ran.stderr) == (2, True, False)


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.slow
def test_ai100_without_a_card_says_so_and_sigterm_lets_a_request_finish(
    build, checkpoint, tmp_path, monkeypatch
):
    overrides = [f"model={checkpoint('json')}", "hw=ai100", "ctx_len=256", "until=compile"]
    build(*overrides)
    monkeypatch.setenv("PIPELINE_API_KEY", "another,key\r\n\nopen-sesame\n")
    body = json.dumps({"model": "mine", "prompt": "my secret", "max_tokens": 20, "ignore_eos": True}).encode()
    with (
        (tmp_path / "log").open("w+") as log,
        as_command("serve", *overrides, "--model-name=mine", stderr=log) as server,
    ):
        assert "on the CPU, not a card" in server.banner
        assert "not a card" in server.fetch("/health")[1]["runner"]
        assert server.fetch("/v1/models")[0] == 401
        for server.key, status in (("another", 401), ("", 401), ("another,key", 200), ("open-sesame", 200)):
            assert server.fetch("/v1/models")[0] == status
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
def test_sighup_lets_a_stream_finish_and_a_client_that_reads_nothing_does_not_hold_up_the_exit(
    build, checkpoint, tmp_path
):
    overrides = [f"model={checkpoint('json')}", "ctx_len=256", "full_batch_size=2", "until=compile"]
    build(*overrides)
    flags = ["--client-timeout-s=3", "--allow-origin=HTTPS://Example.com:443/", "--allow-host=Models"]
    with (tmp_path / "log").open("w+") as log, as_command("serve", *overrides, *flags, stderr=log) as server:
        assert server.fetch("/v1/models", Host="models:80", Origin="https://example.com")[0] == 200
        with server.connect(raw_request("/v1/completions", hostile.unread_body(130, 60))), server.connect():
            wait_until(lambda: server.metric("answers_running"))
            body = {"prompt": "a", "n": 20, "max_tokens": 200, "ignore_eos": True, "stream": True}
            stream = server.send("/v1/completions", body).getresponse()
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: refuses_connections(server))
            server.process.send_signal(signal.SIGHUP)  # A terminal that closes may send it twice.
            events = stream.read().decode()
            assert (events.count('"finish_reason":"length"'), events[-14:]) == (20, "data: [DONE]\n\n")
            assert server.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.fixture(scope="module")
def capped(build, tmp_path_factory):
    folder = write_checkpoint("xml", tmp_path_factory.mktemp("long"), max_position_embeddings=hostile.CTX_LEN)
    overrides = [f"model={folder}", *hostile.SHAPES, "until=compile", "hw.threads=1"]
    build(*overrides)
    with as_command("serve", *overrides, "--client-timeout-s=2") as server:
        hostile.cap(server)
        yield server


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap the memory of another process")
@pytest.mark.parametrize("name", [name for name in hostile.ATTACKS if name not in ONLY_IN_THE_SOAK])
def test_a_hostile_client_is_answered_in_capped_memory_and_so_are_others(capped, name):
    with hostile.bystander(capped):
        hostile.ATTACKS[name](capped, 1)


def test_a_short_soak_loses_no_slot(server):
    outcomes = soak(server, requests=80, seed=0)
    assert outcomes.keys() == {"answered", "dropped", "refused"}
