"""Generation's parts, for tests that choose one by its name."""

from stages.lib.uses.generate.parts import DECODE, LANG, PREFILL, VISION

PARTS = {part.name: part for part in (LANG, PREFILL, DECODE, VISION)}
