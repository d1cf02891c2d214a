"""List, show, verify or clear out what the cache holds."""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from pipeline.cli.console import Console, table
from pipeline.config.composition import Composer
from pipeline.engine.cache.catalogue import Catalogue, Entry, read_catalogue
from pipeline.engine.cache.collection import collect
from pipeline.engine.cache.store import Store
from pipeline.programs.provenance import Provenance
from pipeline.units import format_age, parse_duration
from stages.errors import InputError
from stages.lib.sizes import format_size, parse_size
from stages.spelling import hint

WORDS = {
    "ls": "Print a tree of the entries. This is the default.",
    "show": "Print all that went into the entry or the pack that follows, named by its key or its folder.",
    "verify": "Read every byte, and name the entries that are damaged.",
    "gc": "Remove what interrupted builds left, and with a limit also the entries used least recently.",
}


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--max-size",
        type=parse_size,
        metavar="SIZE",
        help="With `gc`, keep at most this much, such as `50G`.",
    )
    add(
        "--max-age",
        type=parse_duration,
        metavar="AGE",
        help="With `gc`, remove what has been unused for this long, such as `30d`, `12h` or `2w`.",
    )
    add("--dry-run", action="store_true", help="With `gc`, only say what would be removed.")


def run(arguments: argparse.Namespace, console: Console) -> int:
    action, *names = [word for word in arguments.overrides if not _is_override(word)] or ["ls"]
    if action not in ACTIONS:
        raise InputError(f"There is no `cache {action}`. {hint(action, ACTIONS)}")
    if len(names) != (action == "show"):
        raise InputError(
            f"`cache {action}` takes {'one key or folder name' if action == 'show' else 'no name'}."
        )
    if action != "gc" and (arguments.dry_run or (arguments.max_size, arguments.max_age) != (None, None)):
        raise InputError("--max-size, --max-age and --dry-run belong to `cache gc`.")
    composer = Composer(arguments.config_dir, arguments.config_name)
    config = composer.request_for(list(filter(_is_override, arguments.overrides))).config
    arguments.names = names
    with closing(Store(config.cache.root, console.progress)) as store:
        return ACTIONS[action](store, arguments, console)


def _is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key


def _ls(store: Store, arguments: argparse.Namespace, console: Console) -> int:
    catalogue = read_catalogue(store)
    entries, rows, section = list(catalogue.entries.values()), [], None
    largest = max((entry.size for entry in entries), default=0)
    for entry in entries:
        if section != entry.path.parts[0]:
            section = entry.path.parts[0]
            rows.append([f"{section}/", "", "", ""])
        name = "  " * (len(entry.path.parts) - 1) + entry.path.name
        size = format_size(entry.size, largest)
        rows.append([name, size, format_age(time.time() - entry.last_use), _about(entry)])
    if rows:
        console.say(table(rows, right=(1,), indent=""))
    console.say(f"{_count(catalogue, entries)} in {store.root}")
    console.document(
        {"ok": True, "root": store.root, "entries": [_fields(store, entry) for entry in entries]}
    )
    return 0


def _show(store: Store, arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.programs.packs import pack_of

    (name,) = arguments.names
    if pack := pack_of(path := Path(os.path.expanduser(name)).absolute()):  # noqa: PTH111 (never raises)
        fields = _pack_fields(pack, path)
    else:
        entry = read_catalogue(store).find(name)
        provenance = Provenance.of_artifact(store, entry.digest)
        fields = _fields(store, entry) | {"provenance": provenance and asdict(provenance)}
        if entry.manifest:
            fields |= {"needs": entry.needs, "files": asdict(entry.manifest)["files"], "recipe": entry.recipe}
    console.say(yaml.safe_dump(json.loads(json.dumps(fields)), sort_keys=False, allow_unicode=True).rstrip())
    console.document({"ok": True, **fields})
    return 0


def _pack_fields(pack: Path, build: Path) -> dict[str, Any]:
    """A pack of format 1 has no provenance, and in that of a sweep each build has its own."""
    from pipeline.programs.packs import PackIndex, read_checksums

    index, digests = PackIndex.read(pack), read_checksums(pack)
    sizes, has_provenance = index.sizes, str(build.relative_to(pack) / Provenance.FILE) in index.sizes
    return {
        "path": str(pack),
        "builds": [str(pack / name) for name in index.builds],
        "size": sum(sizes.values()),
        "provenance": asdict(Provenance.read(build)) if has_provenance else None,
        "files": {name: {"size": size, "sha256": digests.get(name)} for name, size in sizes.items()},
    }


def _verify(store: Store, arguments: argparse.Namespace, console: Console) -> int:
    catalogue = read_catalogue(store)
    entries, damaged = list(catalogue.entries.values()), []
    with console.progress.task("Verifying", sum(entry.size for entry in entries), "bytes") as advance:
        for entry in entries:
            with store.lock(entry.digest, "use").acquire(console.progress, entry.path.name, shared=True):
                found = store.examine(str(entry.path), thorough=True)
            advance(entry.size)
            if found.state == "newer":
                console.progress.note(f"{entry.path} is left alone: {found.problem}.")
            elif found.state == "damaged":
                damaged.append({**_fields(store, entry), "problem": found.problem})
    for fields in damaged:
        console.say(f"{fields['path']} is damaged: {fields['problem']}.")
    verdict = (
        f"{len(damaged)} damaged. The next build that needs one rebuilds it" if damaged else "all is whole"
    )
    console.say(f"Read {_count(catalogue, entries)}: {verdict}.")
    console.document({"ok": not damaged, "checked": len(entries), "damaged": damaged})
    return 1 if damaged else 0


def _gc(store: Store, arguments: argparse.Namespace, console: Console) -> int:
    done = collect(store, max_size=arguments.max_size, max_age_s=arguments.max_age, dry_run=arguments.dry_run)
    verb = "Would remove" if arguments.dry_run else "Removed"
    for path in (*done.debris, *(entry.path for entry in done.removed)):
        console.say(f"{verb} {path}")
    busy = f", of which builds are using {len(done.in_use)}" if done.in_use else ""
    console.say(
        f"{verb} {_count(done.catalogue, done.removed)}, and {len(done.debris)} left by interrupted builds."
    )
    console.say(f"Kept {_count(done.catalogue, done.kept)}{busy}.")
    if arguments.max_size is arguments.max_age is None and done.kept:
        console.aside("To remove entries too, give --max-size 50G or --max-age 30d.")
    console.document(
        {
            "ok": True,
            "dry_run": arguments.dry_run,
            "removed": [_fields(store, entry) for entry in done.removed],
            "debris": [store.root / path for path in done.debris],
            "kept_bytes": sum(map(done.catalogue.own_size, done.kept)),
        }
    )
    return 0


ACTIONS: dict[str, Callable[[Store, argparse.Namespace, Console], int]] = {
    "ls": _ls,
    "show": _show,
    "verify": _verify,
    "gc": _gc,
}


def _about(entry: Entry) -> str:
    """Return an entry's part, target, precision and shapes, and for an outermost one its model too."""
    if entry.manifest is None:
        return f"{'left alone' if entry.is_newer else 'damaged'}: {entry.problem}"
    options = entry.recipe.get("options")
    options = options if isinstance(options, dict) else {}
    words: list[Any] = [entry.subject] if len(entry.path.parts) == 2 else []
    words += [entry.recipe.get("part"), options.get("target"), options.get("precision")]
    words += [f"{name} {value}" for name, value in (options.get("shapes") or {}).items() if value]
    return ", ".join(str(word) for word in words if word)


def _fields(store: Store, entry: Entry) -> dict[str, Any]:
    return {
        "key": entry.keys[0] if entry.keys else entry.digest,
        "digest": entry.digest,
        "stage": entry.recipe.get("stage"),
        "part": entry.recipe.get("part"),
        "model": entry.subject,
        "path": str(store.root / entry.path),
        "size": entry.size,
        "last_use": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.last_use)),
        "problem": entry.problem or None,
    }


def _count(catalogue: Catalogue, entries: Sequence[Entry]) -> str:
    size = format_size(sum(map(catalogue.own_size, entries)))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size})"
