"""Lists the routes of Anthropic's API."""

from pipeline.server.anthropic.body import MessagesBody
from pipeline.server.anthropic.messages import MessageAnswer, anthropic_error
from pipeline.server.endpoint import Api, Core
from pipeline.server.exchange import Document
from pipeline.server.generation.chat import chat_token_ids
from pipeline.server.generation.model import GENERATE, LanguageModel


def anthropic_api(core: Core) -> Api:
    routes = [
        core.route("/v1/messages", GENERATE, MessagesBody, MessageAnswer),
        core.route("/v1/messages/count_tokens", GENERATE, MessagesBody, _count_tokens),
    ]
    return Api(routes, anthropic_error)


def _count_tokens(body: MessagesBody, model: LanguageModel) -> Document:
    """Count the tokens of such a request's prompt."""
    return Document({"input_tokens": len(chat_token_ids(body, model))})
