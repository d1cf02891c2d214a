"""/v1/responses: writes an answer as a response, in which each block is an item."""

import time
from collections.abc import Iterator
from itertools import count

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError
from pipeline.server.exchange import named_event
from pipeline.server.generation.blocks import Block, BlockAnswer
from pipeline.server.generation.model import LanguageModel
from pipeline.server.openai.chat_body import ToolMode
from pipeline.server.openai.errors import openai_error
from pipeline.server.openai.responses_body import ResponseBody, qualified
from pipeline.server.records import new_id

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseAnswer(BlockAnswer):
    """Answer a conversation in OpenAI's newer form."""

    def __init__(self, body: ResponseBody, model: LanguageModel) -> None:
        super().__init__(body, model)
        self._numbers = count()
        self._namespaced = {
            qualified(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function in body.functions()
            if namespace
        }
        choice, sampling = body.tool_choice, self.work.decoding.sampling
        self._heading = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.name,
            "system_fingerprint": model.fingerprint,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": choice.type
            if isinstance(choice, ToolMode)
            else choice.model_dump(exclude_none=True),
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools if body.chat.shown],
        }

    def whole(self) -> JsonObject:
        usage = self.usage()
        return self._heading | {
            "status": "incomplete" if self.is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def on_start(self) -> Iterator[bytes]:
        response = self._heading | {"status": "in_progress", "output": []}
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def on_block_start(self, block: Block) -> Iterator[bytes]:
        empty = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            empty["content"] = []
        yield self._event("response.output_item.added", output_index=block.index, item=empty)
        if block.kind != "call":
            yield self._event("response.content_part.added", **_place(block), part=_part(block))

    def on_text(self, block: Block, text: str) -> Iterator[bytes]:
        yield self._text_event(block, "delta", delta=text)

    def on_block_end(self, block: Block) -> Iterator[bytes]:
        item = self._item(block)
        if block.kind == "call":
            yield self._text_event(block, "done", name=item["name"], arguments=item["arguments"])
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("response.content_part.done", **_place(block), part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Iterator[bytes]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def failure_event(self, error: ApiError) -> bytes:
        # The openai package raises on the first event's `error`, and Codex reads the second.
        cause = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": str(error)}
        failed = self._heading | {"status": "failed", "error": cause, "output": []}
        first = self._event("error", **cause, param=error.param, **openai_error(error))
        return first + self._event("response.failed", response=failed)

    def _item(self, block: Block) -> JsonObject:
        item = {"id": _item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "call":
            name = self._namespaced.get(block.name, {"name": block.name})
            return {
                "type": "function_call",
                **item,
                "call_id": f"call_{block.id}",
                **name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

    def _text_event(self, block: Block, step: str, **fields: str) -> bytes:
        scores: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"response.{_TEXT_EVENTS[block.kind]}.{step}", **_place(block), **fields, **scores)

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(name, sequence_number=next(self._numbers), **fields)


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _place(block: Block) -> JsonObject:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> JsonObject:
    part: JsonObject = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part
