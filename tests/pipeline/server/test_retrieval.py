"""Clients get the programs' own vectors, rankings and labels from served packs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import pipeline
from pipeline.server.limits import Limits
from pipeline.server.models import Identity, Models, ServedModel
from tests.pipeline.server.running import serving
from tests.support.text_models import QUERY, TEXTS

pytestmark = pytest.mark.slow
NAMES = ("embed/bert", "rerank/bert", "classify/distilbert")
IS_CUT = [len(text) > 100 for text in TEXTS]


@pytest.fixture(scope="module")
def programs(cli, text_model, tmp_path_factory):
    with ExitStack() as stack:
        opened = {}
        for name in NAMES:
            pack = tmp_path_factory.mktemp("packs") / "pack"
            assert cli("pack", f"model={text_model(name)}", "--out", pack).status == 0
            opened[name.partition("/")[0]] = stack.enter_context(pipeline.load_program(pack))
        yield opened


@pytest.fixture(scope="module")
def server(programs):
    with serving(
        Models([ServedModel(each, Identity(use), Limits()) for use, each in programs.items()])
    ) as running:
        yield running


def test_openais_client_gets_the_vectors_in_either_encoding(server, programs):
    wanted = programs["embed"].embed(TEXTS)
    for encoding in ({}, {"encoding_format": "float"}):  # By default it asks for base64.
        reply = server.client.embeddings.create(model="embed", input=TEXTS, **encoding)
        np.testing.assert_array_equal([each.embedding for each in reply.data], wanted.vectors)
        assert [
            each.truncated for each in reply.data
        ] == IS_CUT and reply.usage.prompt_tokens == wanted.tokens
    ids = programs["embed"].tokeniser.tokenise(TEXTS[:1], "Find: ")[0].ids
    for given, extra in ((TEXTS[0], {"prompt_name": "query"}), (ids, {}), ([ids], {})):
        (found,) = server.client.embeddings.create(
            model="embed", input=given, dimensions=8, extra_body=extra
        ).data
        assert [found.embedding] == programs["embed"].embed([ids], dimensions=8).vectors.tolist()


def test_langchain_gets_the_vectors(server, programs, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(
        model="embed", base_url=f"{server.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    wanted = programs["embed"].embed(TEXTS).vectors.tolist()
    assert client.embed_documents(TEXTS) == wanted and client.embed_query(TEXTS[0]) == wanted[0]


def test_a_vector_does_not_depend_on_other_requests(server, programs):
    batches = [TEXTS[start:] * 3 for start in range(len(TEXTS))] * 3
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda texts: server.fetch("/v1/embeddings", {"input": texts})[1], batches))
    alone = {text: programs["embed"].embed(text).vectors[0].tolist() for text in TEXTS}
    for texts, reply in zip(batches, replies, strict=True):
        assert [each["embedding"] for each in reply["data"]] == [alone[text] for text in texts]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_best_first(server, programs, path):
    wanted = programs["rerank"].rerank(QUERY, TEXTS)
    results = [
        {
            "index": at,
            "relevance_score": wanted.scores[at],
            "truncated": IS_CUT[at],
            "document": {"text": TEXTS[at]},
        }
        for at in wanted.order
    ]
    assert server.fetch(path, {"query": QUERY, "documents": TEXTS})[1]["results"] == results
    body = {"model": "rerank", "query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 2}
    assert server.fetch(path, body)[1]["results"] == results[:2]


def test_labels_come_with_their_scores(server, programs):
    wanted, (_, reply) = programs["classify"].classify(TEXTS), server.fetch("/classify", {"input": TEXTS})
    assert tuple(each["label"] for each in reply["data"]) == wanted.labels
    assert [each["probs"] for each in reply["data"]] == wanted.scores.tolist()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": [[15, 99, 13]]}, "set check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [0, 10**30, 2]}, "which the model lacks"),
        ("/v1/embeddings", {"input": []}, "at least 1 item"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048 items"),
        ("/v1/embeddings", {"input": ["a", None]}, "input.1"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "Give 1 to 64"),
        ("/v1/embeddings", {"input": TEXTS, "truncate": False}, "Text 3 has"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "does not support `input_type`"),
        ("/v1/embeddings", {"input": "a", "model": "rerank"}, "needs a model whose use is embed"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents.0"),
        ("/classify", {"input": [[1]]}, "input.0"),
    ],
    ids=range(11),
)
def test_a_bad_request_is_refused(server, path, body, message):
    status, reply = server.fetch(path, body)
    assert status == 400 and message in reply["error"]["message"]
