"""Serves completions one step at a time: the scheduler decides, the runner executes, and answers advance."""

from collections.abc import Collection
from time import perf_counter

import numpy as np

from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.scheduling.scheduler import RequestScheduler, ScheduledRequest, Step
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span


class Batcher:
    """It belongs to one thread, which `Worker` provides."""

    def __init__(self, sequences: Sequences, turn_ends: Collection[int] = ()) -> None:
        """`turn_ends` are the tokens with which a chat template ends a message."""
        self._sequences, self._runner = sequences, sequences.runner
        self._cursors = sequences.allocator.cursors
        self.scheduler = RequestScheduler(sequences.allocator, sequences.runner.limits, turn_ends)
        self._decode_s = 0.0

    def step(self) -> None:
        """Do the next piece of work. A run that fails ends the running completions, but not the queue."""
        try:
            if step := self.scheduler.schedule():
                self._run(step)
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
        finally:
            for request in requests:
                _fail(request.completion, error)

    def _run(self, step: Step) -> None:
        started, spans, wanted = perf_counter(), {}, {}
        for request, count in step.items():
            slot, completion = request.slot, request.completion
            start = self._cursors[slot].length
            if start == request.length - 1 >= request.prompt_length:
                spans[slot] = Span(completion.token_ids[-1:])
            else:
                spans[slot] = span = completion.span(start, start + count)
                wanted[slot] = count if request.is_being_scored else int(not span.following)
        results = self._runner.run(spans, wanted)
        updates = {}
        for request in step:
            updates[request] = self._advance(request, results[request.slot])
        if len(wanted) < len(spans):
            self._decode_s += perf_counter() - started
        for request, update in updates.items():
            if update is not None or request.completion.error is not None:
                self._report(request, update)

    def _advance(self, request: ScheduledRequest, logits: np.ndarray) -> Update | None:
        """Give a completion its logits, and return its next update. If it fails, the others go on."""
        completion, computed = request.completion, self._cursors[request.slot].length
        try:
            if not completion.token_ids and request.is_being_scored:
                completion.score_prompt(computed - len(logits), logits)
            return completion.advance(logits[-1]) if computed == request.length else None
        except Exception as error:
            completion.error = error
            return None

    def _report(self, request: ScheduledRequest, update: Update | None) -> None:
        """Pass an update on, or the completion's error. An answer's slot is free before its end is known."""
        completion = request.completion
        if update is not None:
            completion.decode_clock[1] = self._decode_s
            if len(completion.token_ids) <= 1:
                completion.decode_clock[0] = self._decode_s
            if update.finish_reason is not None:
                self.scheduler.remove(request)
            completion.report(update)
        if completion.error is not None and completion.finish_reason is None:
            self.scheduler.remove(request, keep=False)
            _fail(completion, completion.error)


def _fail(completion: Completion, error: BaseException) -> None:
    completion.error = error
    completion.report(Update(completion.index, None, "", None, "error"))
