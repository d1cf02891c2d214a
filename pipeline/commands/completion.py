"""Print the script with which a shell completes commands, flags, keys, their choices and presets.

It completes `qpc-pipeline`, and not `python -m pipeline`.
"""

import argparse

from pipeline.cli.console import Console
from pipeline.command_name import command_name
from pipeline.version import DISTRIBUTION
from stages.errors import InputError

WORDS = {
    "bash": f'Put `eval "$({DISTRIBUTION} completion bash)"` in `~/.bashrc`.',
    "zsh": f'Put `eval "$({DISTRIBUTION} completion zsh)"` in `~/.zshrc`, after `compinit`.',
    "fish": f"Put `{DISTRIBUTION} completion fish | source` in `~/.config/fish/config.fish`.",
}


def add_arguments(group: argparse._ActionsContainer) -> None:
    """It has no flags of its own."""


def run(arguments: argparse.Namespace, console: Console) -> int:
    from argcomplete import shellcode

    if len(arguments.overrides) != 1 or (shell := arguments.overrides[0]) not in WORDS:
        raise InputError(f"Name one shell: `{command_name()} completion bash`, or zsh, or fish.")
    console.say(script := shellcode([DISTRIBUTION], use_defaults=False, shell=shell))
    console.document({"ok": True, "script": script})
    return 0
