"""Follows a checkpoint's `response_template`, which is transformers' way to describe a model's replies."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from stages.errors import UnsupportedError
from stages.lib.runtime.replies.cursor import Unreadable, compiled
from stages.lib.runtime.replies.formats import CallFormat, Tags, spelling
from stages.lib.runtime.replies.json_reader import decoded
from stages.lib.runtime.replies.options import Function
from stages.lib.runtime.replies.parser import Kind, Layout, Region
from stages.lib.runtime.replies.pieces import JsonObject, ToolCall
from stages.lib.runtime.replies.schemas import alternatives, member, types_of
from stages.lib.runtime.replies.tag_reader import typed
from stages.lib.runtime.text.conversation import REASONING_FIELDS

_CONTENTS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")
_CONSTANTS = {"true": True, "false": False, "null": None}


class ResponseTemplate:
    def __init__(self, description: JsonObject) -> None:
        self._fields = {name: member(field) for name, field in member(description, "fields").items()}
        try:
            self._anchor = _pattern(description, "start_anchor")
            self._bounds = {
                name: (_pattern(f, "open"), _pattern(f, "close")) for name, f in self._fields.items()
            }
            if description.get("version", 1) != 1 or not (self._fields and self._anchor):
                raise ValueError("it is not of version 1, with fields and a start_anchor")
            if unknown := [
                f["content"] for f in self._fields.values() if f.get("content", "text") not in _CONTENTS
            ]:
                raise ValueError(f"it has the content {unknown[0]!r}")
        except Exception as error:  # The `regex` package has an error of its own.
            raise UnsupportedError(
                f"The checkpoint's response_template cannot be followed ({error}). Correct it in "
                "tokenizer_config.json, or remove it."
            ) from error

    def written(self, prompt: str) -> str:
        """Return the start of the reply, which is what the prompt has after the last anchor."""
        ends = [found.end() for found in compiled(self._anchor).finditer(prompt)]
        return prompt[ends[-1] :] if ends else ""

    def layout(self, functions: Mapping[str, Function], known: CallFormat) -> Layout:
        """Where the template describes a known format, our reader takes the calls, since it streams."""
        regions, skipped, rest = [], [], Kind.DROPPED
        takes_ours = bool(functions) and self.describes(known)
        for name, (opening, closing) in self._bounds.items():
            kind = Kind.REASONING if name in REASONING_FIELDS else Kind.CONTENT
            if not opening:
                rest = kind
                skipped += [closing] if closing else []
            elif name != "tool_calls":
                regions.append(Region(opening, closing, kind))
            elif functions and not takes_ours:
                regions.append(Region(opening, closing, partial(_calls, self._fields[name], functions)))
        return Layout(regions, None, tuple(skipped), rest, known if takes_ours else None)

    def describes(self, format: CallFormat) -> bool:
        """Return whether the template reads a call in that format, or says nothing of calls."""
        opening, closing = self._bounds.get("tool_calls", (None, None))
        if not opening:
            return True
        arguments = "" if isinstance(format.arguments, Tags) else "{}"
        text = format.opening + format.head.replace("NAME", "f") + arguments + format.tail + format.closing
        if not (start := compiled(opening).search(text)):
            return False
        end = compiled(closing).search(text, start.end()) if closing else None
        try:
            body = text[start.end() : end.start() if end else None]
            return _calls(self._fields["tool_calls"], {}, body, start.groupdict()) == [ToolCall("f", {})]
        except Unreadable:
            return False

    @property
    def markers(self) -> str:
        """A text that spells every marker inside a reply."""
        patterns = [each or "" for bounds in self._bounds.values() if bounds[0] for each in bounds]
        arguments = json.dumps(
            [field.get("content_args") for field in self._fields.values()], ensure_ascii=False
        )
        return spelling(*patterns, arguments)


def _pattern(holder: JsonObject, key: str) -> str | None:
    """Return the pattern of a delimiter that is a text, a list of texts or a pattern already."""
    if key in holder:
        texts = [holder[key]] if isinstance(holder[key], str) else holder[key]
        pattern = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
        pattern = pattern if len(texts) == 1 else f"(?:{pattern})"
    else:
        pattern = f"(?:{holder[name]})" if (name := f"{key}_pattern") in holder else ""
    compiled(pattern)
    return pattern or None


def _calls(
    field: JsonObject, functions: Mapping[str, Function], text: str, groups: JsonObject
) -> list[ToolCall]:
    try:
        value = _content(text, field.get("content", "text"), member(field, "content_args"))
        if (transform := field.get("transform")) is not None and field.get("transform_each"):
            value = [_filled(transform, groups | item) for item in value]
        elif transform is not None:
            value = _filled(transform, groups | {"content": value})
        calls = decoded(json.dumps(value if isinstance(value, list) else [value]))
    except (
        Exception
    ) as error:  # The description is the checkpoint's and the text the model's. Both may be wrong.
        raise Unreadable from error
    casts = "value_parser_by" not in member(field, "content_args")
    return [_call(member(call, "function") or call, functions if casts else {}) for call in calls]


def _call(described: Any, functions: Mapping[str, Function]) -> ToolCall:
    match described:
        case {"name": str(name), "arguments": dict(arguments)} | {
            "name": str(name),
            "parameters": dict(arguments),
        }:
            schema = functions[name].parameters if name in functions else {}
            for key, value in arguments.items():
                types = types_of(alternatives(member(schema, "properties", key), schema))
                arguments[key] = typed(value, types) if types and isinstance(value, str) else value
            return ToolCall(name, arguments)
    raise Unreadable


def _filled(transform: Any, scope: JsonObject) -> Any:
    """Return the transform with each placeholder, such as `{content.name}`, replaced by its value."""
    if isinstance(transform, dict):
        return {key: _filled(each, scope) for key, each in transform.items()}
    if isinstance(transform, list):
        return [_filled(each, scope) for each in transform]
    if not (isinstance(transform, str) and re.fullmatch(r"\{\w+(\.\w+)*\}", transform)):
        return transform
    value: Any = scope
    for key in transform[1:-1].split("."):
        value = value[key]
    return value


def _content(text: str, kind: str, options: JsonObject) -> Any:
    stripped = text.strip() if options.get("strip", True) else text
    match kind:
        case "json":
            try:
                return json.loads(_standard_json(text, options))
            except ValueError:
                if options.get("allow_non_json"):
                    return stripped
                raise
        case "xml-inline" | "kv-lines":
            values: dict[str, list[Any]] = {}
            for key, value, parser in (_tags if kind == "xml-inline" else _lines)(text, options):
                parsed = (
                    _content(value, parser.get("name", "text"), member(parser, "args")) if parser else value
                )
                values.setdefault(key, []).append(parsed)
            merges = options.get("merge_duplicates")
            return {key: own if merges and len(own) > 1 else own[-1] for key, own in values.items()}
        case "python-call-list":
            return [*map(_python_call, ast.parse(text.strip(), mode="eval").body.elts)]  # type: ignore[attr-defined]
        case "bool":
            return stripped.lower() in ("true", "1")
    return {"text": str, "int": int, "float": float}[kind](stripped)


def _standard_json(text: str, options: JsonObject) -> str:
    """Rewrite a dialect's strings and bare keys. Standard strings match too, so that they stay whole."""
    delimiters = options.get("string_delims", ())
    patterns = [f"{re.escape(start)}(?P<raw>.*?){re.escape(end)}" for start, end in delimiters]
    patterns += [
        r'"(?:[^"\\]|\\.)*+"',
        *([r"(?<=[{,])\s*(?P<raw>\w+)\s*(?=:)"] * bool(options.get("unquoted_keys"))),
    ]

    def standard(found: Any) -> str:
        return found[0] if (raw := found.groupdict().get("raw")) is None else json.dumps(raw)

    return str(compiled("|".join(patterns)).sub(standard, text))


def _tags(text: str, options: JsonObject) -> Iterator[tuple[str, str, JsonObject]]:
    chosen = member(options, "value_parser_by")
    for found in compiled(options["tag_pattern"]).finditer(text):
        own = member(chosen, "parsers", found[chosen["group"]]) if chosen else {}
        yield found["key"], found.groupdict().get("value") or "", own or member(options, "value_parser")


def _lines(text: str, options: JsonObject) -> Iterator[tuple[str, str, JsonObject]]:
    for line in text.split(options.get("line_sep", "\n")):
        key, separator, value = line.partition(options.get("kv_sep", ":"))
        if separator:
            yield (
                _content(key, "text", options),
                _content(value, "text", options),
                member(options, "value_parser"),
            )


def _python_call(node: ast.Call) -> JsonObject:
    """Read `f(x=1)`. Nothing is run."""
    if node.args or not all(each.arg for each in node.keywords):
        raise ValueError("An argument has no name.")
    arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in node.keywords}
    return {"name": ast.unparse(node.func).replace(" - ", "-"), "arguments": arguments}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_CONSTANTS[node.id])
