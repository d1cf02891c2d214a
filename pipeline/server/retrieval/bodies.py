"""Declares the requests for embeddings, as OpenAI spells them, and for rankings and labels, as vLLM does."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from pipeline.server.bodies import Body, Items, as_list

MAX_TEXTS = 2048
_COUNTED = Field(min_length=1, max_length=MAX_TEXTS)


def _as_inputs(given: Any) -> Any:
    """A text is one input, and so is a list of token ids."""
    return [given] if isinstance(given, list) and given and isinstance(given[0], int) else as_list(given)


def _as_text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


_Input = Annotated[
    Annotated[str, Tag("text")] | Annotated[Items[int], Tag("ids")],
    Discriminator(lambda given: "ids" if isinstance(given, list) else "text"),
]


class TextsBody(Body):
    IGNORED = {"user", "priority", "request_id"}
    REFUSED = {
        **dict.fromkeys(
            ("truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc", "rank_fields")
        ),
        **dict.fromkeys(
            ("input_type", "instruction", "messages", "normalize", "raw_scores", "use_activation")
        ),
        "add_special_tokens": True,
    }
    truncate: bool = True


class EmbeddingBody(TextsBody):
    MAX_TOKEN_IDS = 1_000_000
    input: Annotated[Items[_Input], _COUNTED, BeforeValidator(_as_inputs)]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None


class RerankBody(TextsBody):
    query: str
    documents: Annotated[Items[Annotated[str, BeforeValidator(_as_text)]], _COUNTED]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    prompt_name: str | None = None


class ClassifyBody(TextsBody):
    input: Annotated[Items[str], _COUNTED, BeforeValidator(as_list)]
