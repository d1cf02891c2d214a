"""Declares what a caller asks of a reply: the functions that it may call, and the schema of its answer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from stages.lib.runtime.replies.pieces import JsonObject
from stages.lib.runtime.replies.schemas import member


@dataclass(frozen=True)
class Function:
    name: str
    parameters: JsonObject = field(
        default_factory=lambda: {"type": "object", "properties": {}, "additionalProperties": False}
    )
    strict: bool = False
    """Whether the arguments must follow every keyword of the schema."""


@dataclass(frozen=True)
class ReplyOptions:
    functions: Sequence[Function] = ()
    """All those that the model is shown."""
    allowed: Collection[str] | None = None
    """The names of those that it may call. None allows all."""
    required: bool = False
    """Whether it must call one."""
    parallel: bool = True
    """Whether it may call several."""
    schema: JsonObject | None = None
    """The JSON schema of an answer that is no call."""
    strict_schema: bool = True
    """Whether a keyword of that schema which cannot be enforced is an error. Otherwise it is passed over."""

    @classmethod
    def offering(cls, tools: Iterable[Mapping[str, Any]] | None) -> Self:
        """Return the options that leave the model free to call a conversation's tools."""
        described = (member(tool, "function") or tool for tool in tools or ())
        return cls([Function(str(each.get("name", "")), member(each, "parameters")) for each in described])

    @property
    def callable(self) -> dict[str, Function]:
        """The functions that may be called, by name."""
        return {
            each.name: each for each in self.functions if self.allowed is None or each.name in self.allowed
        }

    @property
    def needs_grammar(self) -> bool:
        """Whether something is promised that only a grammar can guarantee."""
        functions = self.callable
        is_free = self.parallel and not self.required and all(f.name in functions for f in self.functions)
        limits_calls = bool(functions) and (not is_free or any(each.strict for each in functions.values()))
        return self.schema is not None or limits_calls
