from contextlib import ExitStack
from functools import cache

import pytest

import pipeline
from tests.pipeline.server.qwen import write_checkpoint
from tests.pipeline.server.running import in_thread


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """`checkpoint("xml")` is a miniature with Qwen's markers as tokens, and a template of that format."""
    return cache(lambda format: write_checkpoint(format, tmp_path_factory.mktemp(format)))


@pytest.fixture(scope="package")
def served(build, checkpoint):
    """`served("xml")` gives the program of that checkpoint, and a server of it."""
    with ExitStack() as stack:

        @cache
        def start(format):
            settings = "ctx_len=256", "full_batch_size=2", "speculation.method=lookup", "until=compile"
            built = build(f"model={checkpoint(format)}", *settings)
            program = stack.enter_context(
                pipeline.load_program(built.step("compile", "lang").path, threads=1)
            )
            return program, stack.enter_context(in_thread(program))

        yield start


@pytest.fixture
def program(served):
    return served("json")[0]


@pytest.fixture
def server(served):
    return served("json")[1]


@pytest.fixture
def steer(monkeypatch):
    """`steer(program, mask)` calls `mask(step, logits)` before each token of the program's next answers."""

    class Steering:
        def __init__(self, mask):
            self.step, self.mask = 0, lambda logits: mask(self.step, logits)

        def accept(self, token_id):
            self.step += 1

    def install(program, mask):
        def submit(spans, decoding, on_update, constraints, streams):
            steerings = [Steering(mask) for _ in spans]
            return type(program).submit(program, spans, decoding, on_update, steerings, streams)

        monkeypatch.setattr(program, "submit", submit)

    return install


@pytest.fixture
def script(program, monkeypatch):
    """`script(text)` makes the program answer so, where the request's grammar allows. It gives the prompts.

    The text may be a function of the prompt.
    """

    class Scripted:
        def __init__(self, text, grammar):
            self.tokens, self.grammar = [*program.codec.encode(text), program.stop_token_ids[0]], grammar

        def mask(self, logits):
            logits[self.tokens[0]] = 1e4
            if self.grammar:
                self.grammar.mask(logits)

        def accept(self, token_id):
            assert token_id == self.tokens.pop(0), "The grammar rules out the script."
            if self.grammar:
                self.grammar.accept(token_id)

    def install(reply):
        def submit(spans, decoding, on_update, constraints=None, streams=None):
            prompts.append(prompt := program.codec.decode(spans[0].token_ids, skip_special_tokens=False))
            text = reply(prompt) if callable(reply) else reply
            scripted = [Scripted(text, grammar) for grammar in constraints or [None] * len(spans)]
            return type(program).submit(program, spans, decoding, on_update, scripted, streams)

        prompts = []
        monkeypatch.setattr(program, "submit", submit)
        return prompts

    return install
