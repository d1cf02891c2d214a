"""Works out what a reply will look like, from the checkpoint, the prompt and what the caller asks for."""

from collections.abc import Sequence
from dataclasses import replace

from stages.errors import UnsupportedError
from stages.lib.runtime.replies.cursor import loosely
from stages.lib.runtime.replies.formats import ReasoningFormat, call_format, reasoning_format
from stages.lib.runtime.replies.options import ReplyOptions
from stages.lib.runtime.replies.parser import Kind, Layout, Region, ReplyParser
from stages.lib.runtime.replies.pieces import assistant_message
from stages.lib.runtime.replies.response_template import ResponseTemplate
from stages.lib.runtime.results import Output
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation
from stages.lib.runtime.text.stream import TextStream


class ExpectedReply:
    """The reply to one prompt. It gives a stream and a parser for each answer."""

    def __init__(
        self, codec: TextCodec, conversation: Conversation, prompt: str, options: ReplyOptions | None = None
    ) -> None:
        """`prompt` is the rendered conversation. By default the model is free to call its tools."""
        template = codec.template_source(conversation) or ""
        self._codec, self.options = codec, options or ReplyOptions.offering(conversation.tools)
        self.tokens = codec.added_tokens
        self.calls = call_format(template)
        self.reasoning = reasoning = reasoning_format(template)
        """How the reply may reason. It is None if the model never does, or the prompt has ruled that out."""
        self.reasons = reasoning is not None
        """Whether the model has a way to reason."""
        self.has_begun_reasoning = bool(reasoning and prompt.rstrip().endswith(reasoning.opening.rstrip()))
        if reasoning and not reasoning.answer and prompt.rstrip().endswith(reasoning.closing):
            self.reasoning = None
        self._layout = _layout(self.reasoning)
        self._written = reasoning.opening if reasoning and self.has_begun_reasoning else ""
        self._markers = self.reasoning.markers if self.reasoning else ""
        if self.options.callable:
            self._layout = replace(self._layout, calls=self.calls)
            self._markers += self.calls.markers
        if codec.facts.response_template:
            try:
                self._follow(ResponseTemplate(codec.facts.response_template), prompt)
            except UnsupportedError:
                if self.options.callable:  # A plain chat can do without it.
                    raise

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        """Return a decoder that keeps the reply's markers, even those that are special tokens."""
        stream = self._codec.stream(after)
        stream.keep(self._markers)
        return stream

    def parser(self) -> ReplyParser:
        return ReplyParser(self._layout, self.options, self._written)

    def with_message(self, output: Output) -> Output:
        """Return the output with its text read. Its calls' ids are unique within their conversation."""
        parser = self.parser()
        pieces = [*parser.push(output.text), *parser.finish(cut=output.finish_reason != "stop")]
        return replace(output, message=assistant_message(pieces, f"call_{output.prompt_tokens}_"))

    def _follow(self, template: ResponseTemplate, prompt: str) -> None:
        layout = template.layout(self.options.callable, self.calls)
        self.reasons |= Kind.REASONING in (layout.rest, *(region.holds for region in layout.regions))
        options = self.options
        if not options.needs_grammar:  # A grammar follows our description, so the parser must then too.
            self._layout, self._written = layout, template.written(prompt)
            self._markers += template.markers
        elif options.callable and not (options.required or layout.calls):
            raise UnsupportedError(
                "No grammar is known for this model's tool calls. Require a call, or leave out `strict`, the "
                "answer's schema and any limit on the calls."
            )


def _layout(reasoning: ReasoningFormat | None) -> Layout:
    if reasoning is None:
        return Layout()
    region = Region(loosely(reasoning.opening), loosely(reasoning.closing), Kind.REASONING, reasoning.skipped)
    return Layout([region], skipped=reasoning.skipped) if reasoning.answer else Layout(leading=region)
