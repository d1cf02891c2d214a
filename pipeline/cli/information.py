"""These functions answer --help, --cfg and --version."""

import argparse
import dataclasses
import json
import textwrap
from typing import Any

import yaml

from pipeline.cli.console import Console
from pipeline.config.composition import GROUPS, Composer
from pipeline.engine.cache.remote_files import redact
from pipeline.version import DISTRIBUTION, VERSION, installed_commit
from stages.errors import InputError
from stages.spelling import hint

WIDTH = 100
INTRODUCTION = """\
Build a Hugging Face checkpoint into a validated program, for this CPU or for Qualcomm Cloud AI 100.
Stages whose results are cached are skipped.

usage: python -m pipeline [COMMAND] [key=value ...] [options]"""
KEYS = """\
keys (--cfg shows them all, with their values):
  model=PRESET | Owner/Name | FOLDER     hw=PRESET     seq=PRESET     until=STAGE
  batch_size=1   prefill_seq_len=128   ctx_len=4096   mode=combined | disaggregated
  precision=fp32 | int8 | int4 on cpu, fp16 | mxfp6 | int4 on ai100
  cache.dir=FOLDER   cache.remote=URL   jobs=N   executor=local | ray"""
EXAMPLES = """\
examples:
  python -m pipeline                                   SmolLM2-135M-Instruct, for this CPU
  python -m pipeline model=qwen3_5_moe hw=ai100        a miniature with random weights, made offline
  python -m pipeline model=Owner/Name precision=int4   any Hub id or folder
  python -m pipeline -m ctx_len=1024,4096              a sweep, which exports once
  python -m pipeline plan model=qwen3_5_35b_a3b hw=ai100 hw.num_devices=4
  python -m pipeline evaluate precision=int4 evaluate.data=chats.jsonl
  python -m pipeline generate --prompt "What is a build system?"
  python -m pipeline chat --program my-pack            a conversation with what `pack --out my-pack` wrote

exit status: 0 done, 1 a stage or validation failed, 2 bad configuration or input, 130 interrupted"""


def show_help(arguments: argparse.Namespace, console: Console) -> int:
    own_help = arguments.parser.format_help().rstrip()
    if not arguments.commands:
        console.say(own_help)
        return 0
    composer = Composer(arguments.config_dir)
    commands = [_entry(name, module.__doc__.splitlines()[0]) for name, module in arguments.commands.items()]
    presets = [_entry(group, " ".join(composer.presets(group))) for group in GROUPS]
    sections = [
        INTRODUCTION,
        "\n".join(["commands (build is the default; each has a --help of its own):", *commands]),
        "\n".join(["presets:", *presets]),
        KEYS,
        own_help[own_help.index("options:") :],
        EXAMPLES,
    ]
    console.say("\n\n".join(sections))
    return 0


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


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=f"  {name:<10}", subsequent_indent=" " * 12)
