"""Chooses the format of tool calls that a model was taught."""

import re

from pipeline.server.replies.json_calls import JsonFormat
from pipeline.server.replies.tool_calls import CALL_START, ToolFormat
from pipeline.server.replies.xml_calls import XmlFormat


def tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template teaches the model, if it is one of ours."""
    if CALL_START not in template:
        return None
    if "<function=" in template and "<parameter=" in template:
        return XmlFormat()
    return JsonFormat() if re.search(r'"arguments\\?"', template) else None
