"""`python -m pipeline serve`, as a process of its own."""

import json
import signal
import socket
from http.client import HTTPException

import pytest

from tests.pipeline.server.running import PATIENCE_S, as_command, wait_until
from tests.pipeline.server.soak import soak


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


def test_a_short_soak_loses_no_slot(server):
    outcomes = soak(server, requests=60, seed=0)
    assert outcomes.keys() == {"answered", "dropped", "refused"}
