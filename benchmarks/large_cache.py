"""A no-op build in a cache of 10,000 artifacts, beside the same in a cache of that build alone."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.contenders import Run, run, scratch
from benchmarks.figures import Figure, interleave, run_suite
from pipeline.cache.catalogue import read_catalogue
from pipeline.cache.manifest import MANIFEST
from pipeline.cache.origins import mark_used, write_origin
from pipeline.cache.store import Store
from pipeline.graph.keys import key_of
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
        models = read_catalogue(store).entries
        for number in range(ARTIFACTS - len(models)):
            model = models[number % len(models)]
            assert model.manifest and model.origin
            recipe = {**model.manifest.recipe, "options": {"number": number}}
            key = key_of(recipe)
            place = model.place.with_name(model.place.name.replace(model.key, key))
            (folder := root / place).mkdir()
            (folder / "payload").write_text(key)
            manifest = store.describe(folder, recipe, {})
            (folder / MANIFEST).write_bytes(manifest.to_bytes())
            store.index.remember_digest((folder / "payload").stat(), manifest.files["payload"].sha256)
            for lock in (store.lock(key, "use"), store.lock(key, "build")):
                with lock:
                    lock.try_acquire(shared=True)
            write_origin(store, key, replace(model.origin, place=str(place)))
            mark_used(store, key)


if __name__ == "__main__":
    run_suite(large_cache)
