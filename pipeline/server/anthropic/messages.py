"""/v1/messages: writes an answer as a message, and an error as Anthropic does."""

import json
from collections.abc import Iterator

from pipeline.server.anthropic.body import MessagesBody
from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.exchange import named_event
from pipeline.server.generation.blocks import Block, BlockAnswer
from pipeline.server.generation.model import LanguageModel
from pipeline.server.records import new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Anthropic's errors have no codes, so clients tell this one by its words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    cause: JsonObject = {"type": kind, "message": f"{opening}{error}"}
    if error.param == "thread":  # This makes the `anthropic` package send whole conversations instead.
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause}


class MessageAnswer(BlockAnswer):
    """Answer a conversation in Anthropic's form."""

    def __init__(self, body: MessagesBody, model: LanguageModel) -> None:
        super().__init__(body, model)
        self._heading = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.name}

    def whole(self) -> JsonObject:
        content = [_content(block) for block in self.blocks]
        return self._heading | {"content": content, **self._ending(), "usage": self._usage()}

    def on_start(self) -> Iterator[bytes]:
        empty: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        yield named_event("message_start", message=self._heading | empty | {"usage": usage})

    def on_block_start(self, block: Block) -> Iterator[bytes]:
        yield named_event("content_block_start", index=block.index, content_block=_content(block))

    def on_text(self, block: Block, text: str) -> Iterator[bytes]:
        kind, field = _DELTAS[block.kind]
        yield named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def on_block_end(self, block: Block) -> Iterator[bytes]:
        if block.kind == "reasoning":  # Clients drop reasoning that has no signature. We never check one.
            delta = {"type": "signature_delta", "signature": block.id}
            yield named_event("content_block_delta", index=block.index, delta=delta)
        yield named_event("content_block_stop", index=block.index)

    def on_end(self) -> Iterator[bytes]:
        yield named_event("message_delta", delta=self._ending(), usage=self._usage())
        yield named_event("message_stop")

    def failure_event(self, error: ApiError) -> bytes:
        return named_event("error", error=anthropic_error(error)["error"])

    def _ending(self) -> JsonObject:
        if self.is_cut:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.reader.has_called:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = self.completions[0].stop_string
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}

    def _usage(self) -> JsonObject:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }


def _content(block: Block) -> JsonObject:
    """Return a block that has just started, or has ended."""
    text = block.text
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": json.loads(text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and block.id}
    return {"type": "text", "text": text}
