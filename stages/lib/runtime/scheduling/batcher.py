"""Serves completions one step at a time: the scheduler decides, the runner executes, and answers advance."""

from collections.abc import Collection
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.scheduling.scheduler import RequestScheduler, ScheduledRequest, Step
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.runtime.speculation.speculator import Speculator

if TYPE_CHECKING:
    from stages.lib.runtime.scheduling.shipped import ShippedPrefixes


class Batcher:
    """It belongs to one thread, which `Worker` provides."""

    def __init__(
        self, sequences: Sequences, turn_ends: Collection[int] = (), speculator: Speculator | None = None
    ) -> None:
        """`turn_ends` are the tokens with which a chat template ends a message."""
        self._sequences, self._runner = sequences, sequences.runner
        self._cursors = sequences.allocator.cursors
        self.scheduler = RequestScheduler(sequences.allocator, sequences.runner.limits, turn_ends)
        self.speculator, self._decode_s = speculator, 0.0
        self.shipped: ShippedPrefixes | None = None

    def step(self) -> None:
        """Do the next piece of work. A run that fails ends the running completions, but not the queue."""
        try:
            if self.shipped and self.scheduler.waiting:
                self.shipped.bring_back()
            if step := self.scheduler.schedule():
                self._run(step)
            if self.speculator:
                self.speculator.release_ended()
            if not self.scheduler.running:
                self._runner.settle()
        except Exception as error:
            self.abort(error, waiting_too=not self.scheduler.running)

    def cancel(self, completion: Completion) -> None:
        """End a completion, and free its slot or its place in the queue."""
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            if request.completion is completion:
                self.scheduler.remove(request)
                completion.report(Update(completion.index, None, "", None, "cancelled"))

    def abort(self, error: BaseException, *, waiting_too: bool = False) -> None:
        """Fail the running completions, and forget all that was computed."""
        requests = [*self.scheduler.running, *(self.scheduler.waiting if waiting_too else ())]
        try:
            for request in requests:
                self.scheduler.remove(request, keep=False)
            self._sequences.release_all()
            if self.speculator:
                self.speculator.clear()
        finally:
            for request in requests:
                _fail(request.completion, error)

    def _run(self, step: Step) -> None:
        started, spans, wanted = perf_counter(), {}, {}
        for request, count in step.items():
            slot, completion = request.slot, request.completion
            start = self._cursors[slot].length
            if start == request.length - 1 >= request.prompt_length:
                draw = completion.draw_for(sampler) if (sampler := self._runner.sampler) else None
                spans[slot] = Span(completion.token_ids[-1:], draw=draw)
            else:
                spans[slot] = span = completion.span(start, start + count)
                wanted[slot] = count if request.is_being_scored else int(not span.following)
        decodes = len(wanted) < len(spans)
        # A run that takes a prompt is busy already, so guesses would only slow it.
        if self.speculator and not wanted:
            guesses, results = self._run_with_guesses(self.speculator, step, spans)
        else:
            guesses, results = {}, self._runner.run(spans, wanted)
        # A request whose guess has overflowed may be set aside, and so leave the step.
        updates = {r: self._advance(r, spans[r.slot], results[r.slot], guesses.get(r)) for r in list(step)}
        if self.speculator and self.speculator.drafter:
            self.speculator.drafter.follow(step)
        if decodes:
            self._decode_s += perf_counter() - started
        for request, own in updates.items():
            if own or request.completion.error is not None:
                self._report(request, own)

    def _run_with_guesses(
        self, speculator: Speculator, step: Step, spans: dict[int, Span]
    ) -> tuple[dict[ScheduledRequest, list[int]], dict[int, np.ndarray]]:
        guesses, wanted = speculator.guess(step), {}
        for request, own in guesses.items():
            spans[request.slot] = Span([*spans[request.slot].token_ids, *own], tentative=len(own))
            wanted[request.slot] = len(own) + 1
        started = perf_counter()
        results = self._runner.run(spans, wanted)
        speculator.note_run(list(map(len, spans.values())), perf_counter() - started)
        return guesses, results

    def _advance(
        self, request: ScheduledRequest, span: Span, logits: np.ndarray, guesses: list[int] | None
    ) -> list[Update]:
        """Give a completion its logits, and return its next updates. If it fails, the others go on."""
        completion, computed = request.completion, self._cursors[request.slot].length
        updates: list[Update] = []
        try:
            if not completion.token_ids and request.is_being_scored:
                completion.score_prompt(computed - len(logits), logits)
            if guesses:
                updates.extend(completion.verify(guesses, logits))
                if computed >= request.length:
                    self.scheduler.rewind(request, request.length - 1)
            elif span.draw:
                updates.append(completion.take(span.draw))
            elif computed == request.length:
                updates.append(completion.advance(logits[-1]))
        except Exception as error:
            completion.error = error
        return updates

    def _report(self, request: ScheduledRequest, updates: list[Update]) -> None:
        """Pass updates on, and then any error. An answer's slot is free before its end is known."""
        completion, error = request.completion, request.completion.error
        for update in updates:
            completion.decode_clock[1] = self._decode_s
            if len(completion.token_ids) <= 1:
                completion.decode_clock[0] = self._decode_s
            if update.finish_reason is not None:
                self.scheduler.remove(request)
            completion.report(update)
            if completion.error is not error:  # The listener has failed, so it hears no more tokens.
                break
        if completion.error is not None and completion.finish_reason is None:
            self.scheduler.remove(request, keep=False)
            _fail(completion, completion.error)


def _fail(completion: Completion, error: BaseException) -> None:
    completion.error = error
    completion.report(Update(completion.index, None, "", None, "error"))
