"""Run as a script: loads a program, forks, and prints what each use of it in the child came to.

A hang anywhere, the child's exit included, ends in an alarm.
"""

import json
import os
import signal
import sys
from threading import Event

import pipeline
from stages.errors import InputError
from stages.lib.runtime.sampling.decoding import Decoding

PROMPT, WATCHDOG_S = [5, 6, 7], 120


def tokens(program):
    return program.generate([PROMPT], max_new_tokens=4, ignore_stop=True).outputs[0].token_ids


def outcome(use):
    try:
        return use()
    except InputError as error:
        return "refused" if "forked" in str(error) else str(error)


def in_a_child(uses):
    """Return the child's exit status. It leaves through Python's whole shutdown, as a worker may."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(WATCHDOG_S)
    print(json.dumps({name: outcome(use) for name, use in uses.items()}), flush=True)
    sys.exit()


def main(path):
    def load():
        return pipeline.load_program(path, threads=2)

    program = load()
    before = tokens(program)
    uses = {"generate": lambda: tokens(program), "close": program.close, "load": lambda: tokens(load())}
    statuses = [in_a_child({}), in_a_child(uses)]

    under_way, forked = Event(), Event()

    def pause(update):
        under_way.set()
        forked.wait()

    [answer] = program.submit([program.encode(PROMPT)], Decoding(4, ignore_stop=True), pause)
    under_way.wait()
    program._worker._lock.acquire()  # The scheduler's thread holds it between any two steps.
    statuses.append(in_a_child({"cancel": answer.cancel, "wait": answer.wait} | uses))
    program._worker._lock.release()
    forked.set()
    print(json.dumps({"statuses": statuses, "tokens": [before, answer.wait().token_ids, tokens(program)]}))


if __name__ == "__main__":
    signal.alarm(4 * WATCHDOG_S)
    main(sys.argv[1])
