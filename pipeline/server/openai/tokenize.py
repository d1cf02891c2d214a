"""/tokenize gives the tokens of a text or of a chat's prompt. OpenAI lacks it, so its form is vLLM's."""

from pipeline.server.bodies import Items
from pipeline.server.errors import ApiError
from pipeline.server.exchange import Document
from pipeline.server.generation.chat import chat_token_ids
from pipeline.server.generation.model import LanguageModel
from pipeline.server.openai.chat_body import ChatBody, ChatMessage
from pipeline.server.openai.choices import spelling


class TokenizeBody(ChatBody):
    prompt: str | None = None
    messages: Items[ChatMessage] = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


def tokenize(body: TokenizeBody, model: LanguageModel) -> Document:
    """Give the `tokens` and the `count` of a `prompt`, or of a chat's `messages`, as vLLM does."""
    codec = model.program.codec
    if (body.prompt is None) != bool(body.messages):
        raise ApiError("Give either `prompt` or `messages`.", param="prompt")
    if body.prompt is None:
        ids = chat_token_ids(body, model)
    else:
        model.check_length(body.prompt, "prompt")
        ids = codec.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    spelt = [spelling(codec.token_bytes(token)) for token in ids] if body.return_token_strs else None
    return Document(
        {"count": len(ids), "max_model_len": model.max_length, "tokens": ids, "token_strs": spelt}
    )
