"""Writes the grammar of a reply, in llguidance's dialect of Lark. It needs the `serve` extra."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stages.errors import InputError
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.replies.formats import Json, Tags, marker
from stages.lib.runtime.replies.json_rules import check_enforceable, json_rule
from stages.lib.runtime.replies.options import Function
from stages.lib.runtime.replies.pieces import JsonObject
from stages.lib.runtime.replies.schemas import alternatives, check_schemas, member, needs_quotes
from stages.lib.runtime.sampling.grammar import GrammarCompiler, GrammarConstraint

MAX_GRAMMAR = 2_000_000
"""The characters in the grammars of a request's answers. Each takes up to 100 bytes once it is compiled."""
_ANYTHING = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"


def reply_constraints(reply: ExpectedReply, compiler: GrammarCompiler, count: int) -> list[GrammarConstraint]:
    """Return a constraint for each of so many answers, which holds it to all that the options promise."""
    options, functions = reply.options, reply.options.callable.values()
    check_schemas([options.schema or {}, *(function.parameters for function in functions)])
    grammar = _ReplyGrammar(reply, compiler.special_token).text()
    _check_size(len(grammar) * count)
    try:
        return compiler.constraints(grammar, count)
    except InputError:
        for function in functions:
            schema = function.parameters | {"type": "object"}
            check_enforceable(schema, function.strict, f"The schema of the tool {function.name}")
        check_enforceable(options.schema or {}, options.strict_schema, "The schema")
        raise


class _Lark:
    """Collects the definitions of a grammar, and spells its texts."""

    def __init__(self, tokens: dict[str, int]) -> None:
        """A grammar must name these tokens by their ids. Their text would not match them."""
        self._tokens = tokens
        self._token = re.compile(
            f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})"
        )
        self._names: dict[tuple[str, str], str] = {}

    def define(self, kind: str, expression: str) -> str:
        """Return the name of a `rule`, of a `TERMINAL`, or of a `lazy` rule, which ends as soon as it can."""
        return self._names.setdefault((kind, expression), f"{kind}_{len(self._names)}")

    def text(self, start: str) -> str:
        rules = (f"{name}{'[lazy]' * (kind == 'lazy')}: {body}" for (kind, body), name in self._names.items())
        return _joined("\n", [f"start: {start}", *rules])

    def literal(self, text: str) -> str:
        parts = filter(None, self._token.split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else _quoted(part) for part in parts
        )

    def free(self, *markers: str, within: str = _ANYTHING) -> str:
        """Return a terminal for any text that spells none of the markers."""
        excluded = "".join(f" & ~({_ANYTHING} {_quoted(each)} {_ANYTHING})" for each in markers)
        return self.define("TERMINAL", within + excluded)

    def through(self, free: str, ending: str) -> str:
        """Return an expression for free text and its ending. The lexer must see those two as one."""
        plain, *rest = self._token.split(ending, maxsplit=1)
        if not plain:
            return f"{free} {self.literal(ending)}"
        joined = self.define("TERMINAL" if rest else "lazy", f"{free} {_quoted(plain)}")
        return f"{joined} {self.literal(''.join(rest))}"


class _ReplyGrammar:
    def __init__(self, reply: ExpectedReply, token_of: Callable[[str], int | None]) -> None:
        self._reply, self._options, self._format = reply, reply.options, reply.calls
        markers = reply.calls.markers + (reply.reasoning.markers if reply.reasoning else "")
        named = ((text, token_of(text)) for text in reply.tokens if text in markers)
        self._lark = _Lark({text: token for text, token in named if token is not None})
        self._lead, _, self._after_name = self._format.head.partition("NAME")
        self._calls = self._calls_after_lead() if self._options.callable else ""

    def text(self) -> str:
        lark, reasoning = self._lark, self._reply.reasoning
        answer = lark.define("rule", self._answer())
        if reasoning is None:
            return lark.text(answer)
        starts = self._starts(in_reasoning=True)
        thought = lark.free(reasoning.closing, *map(marker, starts))
        resumption = lark.literal(reasoning.resumption) or _GAP
        ways = [f"{lark.through(thought, reasoning.closing)} {resumption} {answer}"]
        after = " | ".join(ways + [self._calls_after(thought, start) for start in starts])
        if self._reply.has_begun_reasoning:
            return lark.text(after)
        gap = "" if reasoning.answer else _GAP
        return lark.text(f"{gap} {lark.literal(reasoning.opening)} ({after}) | {answer}")

    def _starts(self, *, in_reasoning: bool = False) -> list[str]:
        """Return the ways in which calls may start after free text. They are those that the parser reads."""
        format = self._format
        if not (self._calls and format.follows_text):
            return []
        may_omit = format.opening and not (format.is_object or in_reasoning)
        return [
            each + self._lead for each in (format.opening, *format.other_openings, *[""] * bool(may_omit))
        ]

    def _answer(self) -> str:
        lark, options, format = self._lark, self._options, self._format
        channel = lark.literal(self._reply.reasoning.answer if self._reply.reasoning else "")
        is_bare = format.is_object and not format.opening
        # With no marker, a call and a JSON answer begin alike. So they must be cut into lexemes alike.
        first = r'"{" "\"name\"" ": "' if is_bare else lark.literal(format.opening + self._lead)
        others = [lark.literal(each + self._lead) for each in format.other_openings]
        calls = f"{'' if is_bare or channel else _GAP} ({' | '.join([first, *others])}) {self._calls}"
        if options.required and self._calls:
            return calls
        if options.schema is not None:
            content = f"{channel} {json_rule(options.schema, options.strict_schema)}"
            return f"{content} | {calls}" if self._calls else content
        if is_bare:  # Prose would swallow the start of a call, unless that ends a lexeme at once.
            start = r'/\s*\{"name": /'
            prose = lark.free(*format.other_openings, within=f"{_ANYTHING} & ~({start} {_ANYTHING})")
            return f"{channel} {prose} | ({' | '.join([lark.define('lazy', start), *others])}) {self._calls}"
        prose = lark.free(*map(marker, self._starts()))
        ways = [self._calls_after(prose, start) for start in self._starts()] or [calls]
        return " | ".join([f"{channel} {prose}", *ways])

    def _calls_after(self, free: str, start: str) -> str:
        rest = start.removeprefix(marker(start))
        return f"{self._lark.through(free, marker(start))} {self._lark.literal(rest)} {self._calls}"

    def _calls_after_lead(self) -> str:
        """Return the rule for all of a reply's calls, from the first one's name on."""
        lark, format, quote = self._lark, self._format, ""
        if format.is_object:  # The quote before the name belongs to the name's lexeme.
            self._lead, quote = self._lead[:-1], '"'
        named = (
            f"{lark.literal(quote + function.name + self._after_name)} {self._arguments(function)}"
            for function in self._options.callable.values()
        )
        call = lark.define("rule", f"({_joined(' | ', named)}) {lark.literal(format.tail)}")
        is_single = format.separator is None or not self._options.parallel
        more = "" if is_single else f"({lark.literal(f'{format.separator}{self._lead}')} {call})*"
        return lark.define("rule", f"{call} {more} {lark.literal(format.closing)}")

    def _arguments(self, function: Function) -> str:
        schema, literal = function.parameters, self._lark.literal
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        keys = [*member(schema, "properties")]
        match self._format.arguments:
            case Tags() as tags:
                entries = (
                    f"(({self._tagged(tags, function, key)}) {literal(tags.after)})"
                    + "?" * (key not in required)
                    for key in keys
                )
                return _joined(" ", entries)
            case Json(quote=str(quote)):
                keys.sort(key=str.lower)
                # Commas follow the entries before one that is sure to be written, and precede those after it.
                sure = next((at for at, key in enumerate(keys) if key in required), len(keys) - 1)
                entries = (
                    f"({literal(',' * (at > sure))} {self._dialect(quote, function, key)} "
                    f"{literal(',' * (at < sure))})" + "?" * (key not in required)
                    for at, key in enumerate(keys)
                )
                return f'"{{" {_joined(" ", entries)} "}}"'
        return json_rule({**schema, "type": "object"}, function.strict)

    def _tagged(self, tags: Tags, function: Function, key: str) -> str:
        literal, end = self._lark.literal, tags.padding + tags.end
        strings, others = _values(function, key)

        def entry(is_string: str, values: list[str]) -> str:
            start = tags.start.replace("IS_STRING", is_string).replace("KEY", key) + tags.padding
            return f"{literal(start)} ({_joined(' | ', values)})"

        texts = [self._string(each, tags.end, end) for each in strings]
        # Where a string may stand as well, the lexer must see a constant and the end tag as one.
        values = [
            " | ".join(literal(text + end) for text in _constants(each))
            or f"{_parameter_rule(each, function)} {literal(end)}"
            for each in others
        ]
        if "IS_STRING" not in tags.start:
            return entry("", texts + values)
        return " | ".join(entry(flag, own) for flag, own in (("true", texts), ("false", values)) if own)

    def _dialect(self, quote: str, function: Function, key: str) -> str:
        strings, others = _values(function, key)
        texts = [f"{self._lark.literal(quote)} {self._string(each, quote, quote)}" for each in strings]
        values = _joined(" | ", [*texts, *(_parameter_rule(each, function, ",") for each in others)])
        return f"{_quoted(key + ':')} ({values})"

    def _string(self, schema: JsonObject, end_marker: str, ending: str) -> str:
        """Return an expression for a string without quotes, and its ending."""
        if "const" in schema:
            return self._lark.literal(schema["const"] + ending)
        least, most = (_count(schema.get(keyword)) for keyword in ("minLength", "maxLength"))
        return self._lark.through(
            self._lark.free(end_marker, within=f"/(?s:.{{{least or 0},{most}}})/"), ending
        )


def _values(function: Function, key: str) -> tuple[Sequence[JsonObject], Sequence[JsonObject]]:
    """Split a parameter's schema into the strings that stand without quotes, and the values in JSON."""
    schema = member(function.parameters, "properties", key)
    if not (choices := alternatives(schema, function.parameters)) and function.strict:
        raise InputError(
            f"A parameter of the tool {function.name} refers to itself with `$ref`, or has too many "
            "alternatives. Simplify it."
        )
    if needs_quotes(choices):
        return [], [schema if choices else {}]
    strings = [each for each in choices if each["type"] == "string"]
    return strings, [each for each in choices if each["type"] != "string"]


def _constants(schema: JsonObject) -> list[str]:
    """Return the spellings of a schema's values, if it has few. Qwen's templates teach Python's too."""
    if schema.get("type") not in ("null", "boolean"):
        return [json.dumps(schema["const"])] if "const" in schema and "type" in schema else []
    values = [schema.get("const")] if "const" in schema or schema["type"] == "null" else [True, False]
    return [spell(value) for value in values for spell in (json.dumps, str)]


def _parameter_rule(schema: JsonObject, function: Function, comma: str = ", ") -> str:
    """A parameter's references point into its function's schema, so what they need of that goes along."""
    if '"$ref"' in json.dumps(schema):
        whole = function.parameters
        if not re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(whole)):
            whole = {key: member(whole, key) for key in ("$defs", "definitions")}
        moved = json.dumps(schema | {"$defs": {"tool": whole}}).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        schema = json.loads(moved)
    return json_rule(schema, function.strict, comma)


def _count(value: Any) -> str:
    return str(value) if type(value) is int else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR:
        raise InputError("The schemas make too large a grammar. Give smaller ones, or lower `n`.")


def _joined(separator: str, expressions: Iterable[str]) -> str:
    """Join the parts of a grammar, and give up as soon as it is too large. References can multiply it."""
    parts, characters = [], 0
    for expression in expressions:
        _check_size(characters := characters + len(expression))
        parts.append(expression)
    return separator.join(parts)
