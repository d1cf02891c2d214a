"""One request, as each API spells it."""

CHAT, RESPONSES, MESSAGES = GENERATING = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PATHS = (*GENERATING, "/v1/messages/count_tokens", "/tokenize")


def request(path, text="Hello", *, most_tokens=2, images=(), tools=0, **fields):
    """Return a body in which the user says the text, and shows the images at these URLs."""
    names = [f"f{number}" for number in range(tools)]
    if path == RESPONSES:
        parts = [
            {"type": "input_text", "text": text},
            *({"type": "input_image", "image_url": u} for u in images),
        ]
        return {
            "input": [{"role": "user", "content": parts}],
            "tools": [{"type": "function", "name": name} for name in names],
            "max_output_tokens": most_tokens,
        } | fields
    if path.startswith(MESSAGES):
        shown = [{"type": "image", "source": _source(url)} for url in images]
        functions = [{"name": name, "input_schema": {}} for name in names]
        fields = {"thinking": {"type": "adaptive"}} | fields
    else:
        shown = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        functions = [{"type": "function", "function": {"name": name}} for name in names]
    messages = [{"role": "user", "content": [{"type": "text", "text": text}, *shown]}]
    return {"messages": messages, "tools": functions, "max_tokens": most_tokens} | fields


def _source(url):
    _, is_inline, data = url.partition(";base64,")
    return (
        {"type": "base64", "media_type": "image/png", "data": data}
        if is_inline
        else {"type": "url", "url": url}
    )


def cached_tokens(answer):
    usage = answer["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]
