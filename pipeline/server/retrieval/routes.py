"""Answers requests for embeddings, rankings and labels. Each result says whether its text was cut."""

import secrets
from base64 import b64encode
from typing import TYPE_CHECKING

from pipeline.server.bodies import JsonObject
from pipeline.server.endpoint import Api, Core
from pipeline.server.errors import ApiError
from pipeline.server.exchange import Computation, Exchange
from pipeline.server.models import ServedModel
from pipeline.server.openai.errors import openai_error
from pipeline.server.retrieval.bodies import ClassifyBody, EmbeddingBody, RerankBody, TextsBody

if TYPE_CHECKING:
    from stages.lib.uses.classify.program import Classification, Classifier
    from stages.lib.uses.embed.program import Embedder, Embeddings
    from stages.lib.uses.rerank.program import Ranking, Reranker
    from stages.lib.uses.shared.program import TextResult


def retrieval_api(core: Core) -> Api:
    routes = [
        core.route("/v1/embeddings", ["embed"], EmbeddingBody, _embed),
        core.route("/v1/rerank", ["rerank"], RerankBody, _rerank),
        core.route("/v2/rerank", ["rerank"], RerankBody, _rerank),
        core.route("/classify", ["classify"], ClassifyBody, _classify),
    ]
    return Api(routes, openai_error)


def _embed(body: EmbeddingBody, model: "ServedModel[Embedder]") -> Exchange:
    """Turn texts into vectors."""
    if not all(isinstance(each, str) or model.program.tokeniser.is_framed(each) for each in body.input):
        # By default LangChain sends the ids of OpenAI's tokenizer, whose vectors would mean nothing.
        raise ApiError(
            "These token ids lack this model's special tokens, so another tokenizer may have made them. "
            "Send texts. In LangChain, set check_embedding_ctx_length=False.",
            param="input",
        )

    def write(result: "Embeddings") -> tuple[JsonObject, int]:
        if body.encoding_format == "base64":
            vectors = [b64encode(vector.tobytes()).decode() for vector in result.vectors.astype("<f4")]
        else:
            vectors = result.vectors.tolist()
        data = _numbered([{"object": "embedding", "embedding": vector} for vector in vectors], result)
        return _reply(body, model.name, result, object="list", data=data)

    keywords = body.model_dump(include={"prompt_name", "dimensions", "truncate"})
    return Computation(model.program.submit(body.input, **keywords), write)


def _rerank(body: RerankBody, model: "ServedModel[Reranker]") -> Exchange:
    """Rank documents by how well they answer a query."""

    def write(result: "Ranking") -> tuple[JsonObject, int]:
        scored = _numbered([{"relevance_score": score} for score in result.scores.tolist()], result)
        results = [
            scored[index] | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in result.order[: body.top_n or None]
        ]
        return _reply(body, model.name, result, results=results)

    keywords = body.model_dump(include={"prompt_name", "truncate"})
    return Computation(model.program.submit(body.query, body.documents, **keywords), write)


def _classify(body: ClassifyBody, model: "ServedModel[Classifier]") -> Exchange:
    """Give each text's likeliest label, and the score of every label."""

    def write(result: "Classification") -> tuple[JsonObject, int]:
        rows = zip(result.labels, result.scores.tolist(), strict=True)
        data = [{"label": label, "probs": scores, "num_classes": len(scores)} for label, scores in rows]
        return _reply(body, model.name, result, object="list", data=_numbered(data, result))

    return Computation(model.program.submit(body.input, truncate=body.truncate), write)


def _numbered(items: list[JsonObject], result: "TextResult") -> list[JsonObject]:
    cut = set(result.truncated)
    return [{"index": index, **item, "truncated": index in cut} for index, item in enumerate(items)]


def _reply(body: TextsBody, name: str, result: "TextResult", **fields: object) -> tuple[JsonObject, int]:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"id": secrets.token_hex(16), "model": body.model or name, **fields, "usage": usage}, result.tokens
