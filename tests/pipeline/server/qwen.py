"""Chat templates that teach each of Qwen's two formats of tool call, a checkpoint with each, and tools."""

import json

from tokenizers import Tokenizer

from tests.support.checkpoints import resized

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | map(attribute="function.name") | join(",") }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}{{ part.text or "<|vision_start|><|image_pad|><|vision_end|>" }}{% endfor %}
{% endif %}
{% for call in message.tool_calls | map(attribute="function") %}<tool_call>CALL</tool_call>{% endfor %}
<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% else %}OPENING{% endif %}"""
_JSON = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
_XML = (
    "<function={{ call.name }}>{% for key, value in call.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>"
)
TEMPLATES = {
    "json": _TEMPLATE.replace("CALL", _JSON).replace("OPENING", ""),
    "xml": _TEMPLATE.replace("CALL", _XML).replace("OPENING", "<think>\n"),
}


def write_checkpoint(format, parent, **sizes):
    """Return a miniature with Qwen's markers as tokens, and a template of that format."""
    folder = resized("llama", parent, vocab_size=520, num_hidden_layers=1, **sizes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATES[format]}))
    return folder


def tool(**fields):
    parameters = {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "metric": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
            "unit": {"$ref": "#/$defs/unit"},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
        "$defs": {
            "unit": {"enum": ["C", "°F", "1"]},
            "hour": {"type": "integer", "minimum": 0, "maximum": 23},
        },
    }
    return {"type": "function", "function": {"name": "weather", "parameters": parameters, **fields}}


TOOLS = [tool(), {"type": "function", "function": {"name": "now"}}]
LONG_CALL = (
    '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "city": "'
    + "Llanfair " * 9
    + '"}}\n</tool_call>'
)
"""It is long enough to be streamed before it has ended."""
