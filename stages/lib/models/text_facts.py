"""What transformers made of a checkpoint's tokenizer. The load stage writes it, and the runtime reads it."""

from dataclasses import dataclass, field
from typing import Any

from stages.records import Record

VOCABULARY_FILE = "resolved_tokenizer.json"
"""The tokenizer as transformers built it, in the format of the `tokenizers` library.

It can differ from the checkpoint's own tokenizer.json. It is absent for a class that is written in Python.
"""


@dataclass(frozen=True)
class TextFacts(Record):
    """All that text needs beside the vocabulary. Format 1 has only the checkpoint's own files."""

    FILE = "text.json"
    FORMAT = 3

    problem: str | None = None
    """Why the checkpoint cannot read text, as a sentence. It is None if the tokenizer works."""
    tokenizer_class: str = ""
    size: int = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The variables that a chat template gets, such as `bos_token`."""
    templates: dict[str, str] = field(default_factory=dict)
    """The tokenizer's chat templates by name, such as `default` and `tool_use`."""
    image_templates: dict[str, str] = field(default_factory=dict)
    """The processor's chat templates, which transformers takes for a conversation with images."""
    response_template: dict[str, Any] | None = None
    """The tokenizer's description of the model's replies, in transformers' form."""
    splits_special_tokens: bool = False
    """Whether a special token's name in a text is read as ordinary text."""
    control_tokens: tuple[str, ...] = ()
    """Tokens that are not special, but that the tokenizer reserves for its chat template."""
    fill_token: str | None = None
    """Code Llama's class rearranges a text that has this marker."""
    cleans_up_spaces: bool = False
    """Whether decoding removes the spaces before punctuation."""

    gives_token_types: bool = False
    """Whether the model is told which text of a pair each token belongs to."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Format 2 said whether messages stay text, which now holds for every tokenizer."""
        return {name: value for name, value in fields.items() if name != "escapes_messages"}
