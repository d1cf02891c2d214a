"""Kill builds and fill their disk, and check that the next run ends with the bytes of a clean build.

Each build is forked from this process, which has run the stages once, so faults land in real work.
"""

import argparse
import errno
import gc
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing
from io import StringIO
from pathlib import Path

from pipeline.cli.main import main
from pipeline.cli.process import QUIET
from pipeline.engine.cache.collection import collect
from pipeline.engine.cache.store import Store
from stages.progress import Progress
from tests.pipeline.toy import Toy, artifacts

CRASHED = 99
NOT_REACHED = 98
WRITES = ("open", "os.mkdir", "os.rename", "os.utime", "fsync")


class Stress:
    def __init__(self, folder, arguments, seed):
        self.cache, self.clean = folder / "cache", folder / "clean"
        self.arguments = [*arguments, f"cache.dir={self.cache}"]
        self.random = random.Random(seed)
        self.expect(self.finish(self.fork()), 0, "the clean build")
        self.expected = artifacts(self.cache, reproducible_only=True)
        self.names = set(artifacts(self.cache))
        self.cache.rename(self.clean)

    def fork(self, *flags, before=None):
        sys.stdout.flush()
        if pid := os.fork():
            return pid
        status, output = CRASHED, StringIO()
        try:
            reached = before() if before else None
            status = main([*self.arguments, *flags], output, output)
            if status and not before:
                print(output.getvalue(), file=sys.stderr)
            if status and before and "space" not in output.getvalue() and "disk" not in output.getvalue():
                raise AssertionError(f"The message does not name the full disk:\n{output.getvalue()}")
            status = NOT_REACHED if reached and not reached() else status
        except BaseException:
            status = CRASHED
            traceback.print_exc()
        os._exit(status)

    def finish(self, pid):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def expect(self, found, expected, what):
        if found != expected:
            sys.exit(f"Failed: {what} gave {found}, not {expected}.")

    def prepare(self, start):
        """An empty cache, or a full one of which something must be written again. Returns the flags."""
        shutil.rmtree(self.cache, ignore_errors=True)
        if start == "empty":
            return []
        shutil.copytree(self.clean, self.cache)
        if start == "forced":
            return ["--force", "export,compile"]
        next(self.cache.rglob("model.onnx.data")).unlink()
        return []

    def recover(self, what):
        if self.random.random() < 0.5:
            self.collect(what)
        self.expect(self.finish(self.fork()), 0, f"the run after {what}")
        self.collect(what)
        found = artifacts(self.cache, reproducible_only=True)
        differing = [name for name in {*found, *self.expected} if found.get(name) != self.expected.get(name)]
        self.expect(differing, [], f"comparing with a clean build after {what}")
        self.expect(set(artifacts(self.cache)) ^ self.names, set(), f"listing the files after {what}")

    def collect(self, what):
        with closing(Store(self.cache, Progress())) as store:
            collect(store, max_size=None, max_age_s=None, dry_run=False)
        debris = [path for path in self.cache.rglob("*") if path.name[0] == "." or path.suffix == ".partial"]
        self.expect(debris, [], f"looking for debris after {what} and gc")

    def kill(self, count):
        starts = ["empty", "empty", "forced", "damaged"]
        spans = {start: self.span(start) for start in set(starts)}
        killed = 0
        while killed < count:
            start = self.random.choice(starts)
            delay = self.random.uniform(0, spans[start])
            pid = self.fork(*self.prepare(start))
            time.sleep(delay)
            os.kill(pid, signal.SIGKILL)
            if self.finish(pid) == -signal.SIGKILL:
                killed += 1
                self.recover(f"kill {killed}, {delay:.3f} s into a build on a cache that was {start}")
        print(f"Recovered from {killed} kills.")

    def span(self, start):
        flags, began = self.prepare(start), time.monotonic()
        self.expect(self.finish(self.fork(*flags)), 0, f"a build on a cache that was {start}")
        return time.monotonic() - began

    def refuse_writes(self, every):
        faults = 0
        for start in ("empty", "forced"):
            for number in itertools.count(0, every):
                status = self.finish(
                    self.fork(*self.prepare(start), before=lambda n=number: self.fail_from(n))
                )
                if status == NOT_REACHED:
                    break
                what = f"ENOSPC from write {number} on a cache that was {start}"
                self.expect(status in (0, 1), True, f"a clean exit on {what}")
                self.recover(what)
                faults += 1
        print(f"Recovered from ENOSPC at {faults} writes.")

    def fail_from(self, number):
        """From the write of that number on, whatever would make, move or sync a file in the cache fails."""
        seen, sync = 0, os.fsync

        def hook(event, arguments):
            nonlocal seen
            if event not in WRITES or not str(arguments[0]).startswith(str(self.cache)):
                return
            if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
            if event == "os.mkdir" and os.path.exists(arguments[0]):  # noqa: PTH110
                return
            seen += 1
            if seen > number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(arguments[0]))

        def fsync(descriptor):
            hook("fsync", [self.cache])
            sync(descriptor)

        os.fsync = fsync
        sys.addaudithook(hook)
        return lambda: seen > number

    def fill_disk(self, steps):
        """Leave the build less room than it needs, by steps. SQLite and half-written files get ENOSPC too."""
        ballast = self.cache.with_name("ballast")
        needed = sum(path.stat().st_blocks * 512 for path in self.clean.rglob("*"))
        if shutil.disk_usage(self.clean).free > 2**30:
            sys.exit("--fill fills the disk that holds the temporary folder. Set TMPDIR to one under 1 GiB.")
        for step in range(steps):
            self.prepare("empty")
            with ballast.open("wb") as file:
                room = needed * step // steps
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.clean).free - room)
            status = self.finish(self.fork(before=_trust_the_disk))
            ballast.unlink()
            self.expect(status in (0, 1), True, f"a clean exit with {room} bytes free")
            self.recover(f"a build with {room} bytes free")
        print(f"Recovered from {steps} full disks.")


def _trust_the_disk():
    """Otherwise the build would see that it has too little room, and never begin to write."""
    usage = shutil.disk_usage("/")._replace(free=2**60)
    shutil.disk_usage = lambda path: usage


def _warm_up(folder, arguments):
    """Build once in this process, so that no fork imports or parses anything. A fork would lose threads."""
    os.environ.update(QUIET, OMP_NUM_THREADS="1", PIPELINE_THREADS="1", TOKENIZERS_PARALLELISM="false")
    main([*arguments, f"cache.dir={folder / 'warm'}"], StringIO(), StringIO())
    gc.freeze()


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["model=llama", "seq=short"])
    parser.add_argument("--toy", action="store_true", help="run toy stages, which take no time")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--every", type=int, default=1, help="inject ENOSPC at every so many writes; 0: none")
    parser.add_argument("--fill", type=int, default=0, metavar="STEPS", help="really fill a small TMPDIR")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, arguments = Path(name).resolve(), options.overrides
        if options.toy:
            toy = Toy(folder)
            os.environ["TOY_SCRIPT"], arguments = str(toy.script), toy.arguments
        _warm_up(folder, arguments)
        stress = Stress(folder, arguments, options.seed)
        if options.kills:
            stress.kill(options.kills)
        if options.every:
            stress.refuse_writes(options.every)
        if options.fill:
            stress.fill_disk(options.fill)


if __name__ == "__main__":
    run()
