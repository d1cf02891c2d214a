"""A no-op build in a cache of 10,000 artifacts, beside the same in a cache of that build alone."""

import hashlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.contenders import Run, run, scratch
from benchmarks.figures import Figure, interleave, run_suite
from pipeline.engine.cache.manifest import File
from pipeline.engine.cache.store import Store
from pipeline.engine.keys import hash_of
from stages.progress import Progress

ARTIFACTS = 10_000
REPEATS = 15


def large_cache() -> Iterator[Figure]:
    with scratch() as folder:
        caches = {"small": folder / "small", "large": folder / "large"}
        _build(caches["small"])
        shutil.copytree(caches["small"], caches["large"])
        _crowd(caches["large"])
        builds = {name: partial(_no_op, cache) for name, cache in caches.items()}
        interleave(builds, 2)  # lets the digests of the copied files be remembered
        seconds = interleave(builds, REPEATS)
    work = f"No-op build, cache of {ARTIFACTS:,} artifacts"
    yield Figure(work, "s", seconds["large"], "a cache of one build", seconds["small"], at_most=1.2)


def _build(cache: Path) -> Run:
    return run(sys.executable, "-m", "pipeline", "model=llama", f"cache.dir={cache}", "--json")


def _no_op(cache: Path) -> float:
    done = _build(cache)
    assert {step["status"] for step in done.build["stages"]} == {"cached"}
    return done.seconds


def _crowd(root: Path) -> None:
    """Put whole entries beside each of the build's own, with the state that their builds would leave."""
    with closing(Store(root, Progress())) as store:
        originals = list(store.recipes.latest())
        for number in range(ARTIFACTS - len(originals)):
            original = originals[number % len(originals)]
            recipe = {**original.recipe, "options": {"number": number}}
            key = hash_of(recipe)
            payload = File(len(key), hashlib.sha256(key.encode()).hexdigest())
            manifest = replace(original.manifest, files={"payload": payload}, logs=())
            (folder := root / manifest.path).mkdir()
            (folder / "payload").write_text(key)
            manifest.write(folder)
            store.recipes.write(replace(original, key=key, recipe=recipe, manifest=manifest))
            store.index.remember_digest((folder / "payload").stat(), payload.sha256)
            with store.turn(key, key), store.turn(manifest.digest, key):
                store.mark_used(manifest.digest)


if __name__ == "__main__":
    run_suite(large_cache)
