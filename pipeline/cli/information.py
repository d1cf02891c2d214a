"""These functions answer --cfg and --version."""

import argparse
import dataclasses
import json
from typing import Any

import yaml

from pipeline.cli.console import Console
from pipeline.config.composition import Composer
from pipeline.engine.cache.remote_files import redact
from pipeline.version import DISTRIBUTION, VERSION, installed_commit
from stages.errors import InputError
from stages.spelling import hint


def show_config(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.cfg not in ("job", "all"):
        raise InputError(
            f"--cfg takes job, not {arguments.cfg!r}. Put overrides before it, or write --cfg job."
        )
    composer = Composer(arguments.config_dir, arguments.config_name)
    trees = []
    for settings in composer.sweep(arguments.overrides, multirun=arguments.multirun):
        tree = json.loads(json.dumps(dataclasses.asdict(composer.compose(settings).config)))
        tree["cache"]["remote"] = tree["cache"]["remote"] and redact(tree["cache"]["remote"])
        trees.append(_select(tree, arguments.package))
    console.say(yaml.safe_dump_all(trees, sort_keys=False, allow_unicode=True).removesuffix("...\n").rstrip())
    console.document({"ok": True, "configs": trees})
    return 0


def show_version(arguments: argparse.Namespace, console: Console) -> int:
    commit = installed_commit()
    console.say(f"{DISTRIBUTION} {VERSION}" + f" (commit {commit})" * bool(commit))
    console.document({"ok": True, "version": VERSION, "commit": commit})
    return 0


def _select(tree: Any, key: str | None) -> Any:
    for name in key.split(".") if key else ():
        if not isinstance(tree, dict) or name not in tree:
            raise InputError(f"The config has no {key}. {hint(name, tree) if isinstance(tree, dict) else ''}")
        tree = tree[name]
    return tree
