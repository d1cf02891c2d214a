"""The sequences of tokens that a language program holds. Each can be extended, kept and restored."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.parts import MOST_TENTATIVE
from stages.lib.runtime.runners.pages import PageRunner
from stages.lib.runtime.runners.runner import Runner
from stages.lib.runtime.runners.slots import SlotRunner
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import Allocator, Snapshot
from stages.lib.runtime.state.budget import NO_BUDGET
from stages.lib.runtime.state.cursor import Cursor
from stages.lib.runtime.state.pages import PageAllocator
from stages.lib.runtime.state.slots import SlotAllocator


class Sequences:
    """Holds one sequence in each of a program's slots. A call leaves the slots that it does not name alone.

    It joins an allocator and a runner for callers that drive the slots themselves, such as validation. One
    thread at a time may call it. If a run fails, release or restore the slots that the call named.
    """

    def __init__(
        self, spec: ProgramSpec, prefill: Session, decode: Session, budget: int | None = None
    ) -> None:
        """`budget` is the most bytes of host memory that state may take."""
        self.allocator: Allocator[Any]
        self.runner: Runner
        # A user's own target need not know of paging.
        self.is_paged = bool(pools := getattr(decode, "pools", ()))
        if pools:
            self.allocator = pages = PageAllocator(spec, pools, budget)
            self.runner = PageRunner(spec, pages, decode)
        else:
            on_host, device_rows = prefill.state_on_host, getattr(prefill, "device_rows", None)
            slots = SlotAllocator(spec, budget or NO_BUDGET, on_host=on_host, device_rows=device_rows)
            self.allocator = slots
            self.runner = SlotRunner(spec, slots, prefill, decode)
        self.slots = self.allocator.slots
        self.max_length = self.allocator.max_length
        """The most tokens that a slot holds."""
        self.chunk_length = self.allocator.chunk_length
        """The most tokens of a slot that one run takes."""
        self.most_tentative = min(spec.context.guesses or MOST_TENTATIVE, self.chunk_length - 1)
        """The most guesses that one run can check after a token."""
        self.why_no_guesses = self.runner.why_no_guesses or "its prefill_seq_len is 1" * (
            self.chunk_length == 1
        )
        """A clause on why the program cannot check guesses, if it cannot."""
        self._takes_images, self._spec = spec.interface.vision is not None, spec

    def length(self, slot: int) -> int:
        """Return the number of tokens in the slot."""
        return self.allocator.cursors[self._checked(slot)].length

    def check(self, span: Span, after: int = 0) -> None:
        """Refuse a span that a slot could not take after so many tokens."""
        length = after + len(span)
        if not len(span):
            raise InputError("The span is empty. Give at least one token.")
        if length > self.max_length:
            raise InputError(
                f"The sequence would have {length} tokens, and a slot holds at most {self.max_length}. "
                f"Give ctx_len={length + 1} or more."
            )
        if span.images and not self._takes_images:
            raise InputError("The span has images, but this build is text only.")
        if span.images and span.images.lookahead is not None:
            self._check_lookahead(span)
        if span.tentative > (most := min(len(span), MOST_TENTATIVE)):
            raise InputError(f"The span has {span.tentative} tentative tokens. Give at most {most}.")

    def extend(
        self, spans: Mapping[int, Span], logits: Literal["last", "all"] = "last"
    ) -> dict[int, np.ndarray]:
        """Add a span to each named slot, and return each slot's logits as [tokens, vocabulary].

        They are those after the span's last token, or after each of its tokens. Spans may have any lengths.
        """
        for slot, span in spans.items():
            self.check(span, self.length(slot))
        if not spans:
            return {}
        for slot, span in spans.items():
            self._rotate_for(slot, self.allocator.cursors[slot], span)
            self._reserve(slot, self.length(slot) + len(span))
        wanted = {slot: len(span) if logits == "all" else 1 for slot, span in spans.items()}
        return self.runner.run_in_chunks(spans, wanted)

    def snapshot(self, slot: int) -> Snapshot:
        """Return the slot's sequence as it is now. It lasts until `release_all`, or the next request."""
        return self.allocator.snapshot(self._checked(slot))

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        """Replace the slot's sequence with a snapshot from any slot."""
        self.allocator.restore(self._checked(slot), snapshot, snapshot.length)

    def rewind(self, slot: int, length: int) -> None:
        """Keep only the slot's first `length` tokens, where its kinds of state can drop the others."""
        self.allocator.rewind(self._checked(slot), length)
        self.runner.settle()

    def release(self, slot: int) -> None:
        """Empty the slot, so that its next span starts a new sequence. This runs nothing."""
        self.rewind(slot, 0)

    def release_all(self) -> None:
        """Empty every slot, and drop every snapshot."""
        self.allocator.clear()
        self.runner.settle()

    def _check_lookahead(self, span: Span) -> None:
        """Refuse tokens that attend to each other, unless one run can take them."""
        if span.lookahead[-1]:
            raise InputError("The span ends among tokens that attend to each other. Give them in one span.")
        if not self._spec.static_shapes:
            return
        if (together := span.lookahead.max() + 1) > self.chunk_length:
            raise InputError(
                f"{together} tokens of the prompt attend to each other, and a run takes {self.chunk_length}. "
                f"Build with prefill_seq_len={together} or more."
            )
        most = self._spec.specializations[0]["vision_size"]
        if any(
            chunk.images and chunk.images.is_image.sum() > most
            for chunk in span.chunks(self.chunk_length, most)
        ):
            raise InputError(
                "The prompt's images attend to each other, and a run takes only one. Give one image."
            )

    def _checked(self, slot: int) -> int:
        if not 0 <= slot < self.slots:
            raise InputError(f"The program has {self.slots} slots, so there is no slot {slot}.")
        return slot

    def _reserve(self, slot: int, length: int) -> None:
        while not self.allocator.reserve(slot, length):
            if (prefix := next((each for each in self.allocator.snapshots if each.key), None)) is None:
                raise InputError(
                    "The sequences do not fit together. Raise hw.state_memory, or use fewer slots."
                )
            self.allocator.drop(prefix)

    def _rotate_for(self, slot: int, cursor: Cursor, span: Span) -> None:
        """Run the slot's tokens again if the span takes it to the other side of LongRoPE's original context.

        The sequence's length decides how all of its tokens are rotated, so every stored key changes.
        """
        is_long = self.allocator.is_long
        if cursor.length and is_long(cursor.run_for) != is_long(cursor.final_length(span)):
            self.allocator.rewind(slot, 0)
            following = len(span) + span.following
            self.extend({slot: Span(cursor.keys, following=following, adapter=cursor.adapter)})
