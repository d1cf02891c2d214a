"""Says what may follow in a command line, when a shell asks.

argcomplete speaks to bash, zsh and fish, and deals with their quotes and with the `=` inside a word. It is
not shown the commands' own parsers, since parsing a flag such as `--prompt-file -` would read from stdin.
"""

import argparse
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.arguments import common_parser, describe, parser_of, split_command
from pipeline.cli.catalogue import command_names, find_command, summary
from stages.errors import BuildError

if TYPE_CHECKING:
    from pipeline.config.keys import Key

Offers = dict[str, str]
"""Words, each with the sentence that zsh and fish show beside it."""


def answer_shell() -> None:
    """Write the completions that the shell has asked for, and end the process."""
    import argcomplete

    def complete(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> Offers:
        return offers(parsed_args.words, prefix)

    line = argparse.ArgumentParser(add_help=False, prefix_chars="\0")  # So a flag is a word like any other.
    line.add_argument("words", nargs="*").completer = complete  # type: ignore[attr-defined]
    argcomplete.autocomplete(line)


def offers(before: Sequence[str], start: str) -> Offers:
    """Return the words that begin with `start`, and may follow the arguments that are before it."""
    try:
        found = _offers(list(before), start)
    except BuildError:  # The command will say what is wrong when it is run.
        return {}
    return {word: _brief(text) for word, text in found.items() if word.startswith(start)}


def _offers(before: list[str], start: str) -> Offers:
    command, rest = split_command(before)
    is_at_flag = any(word.startswith("-") for word in (*rest[-1:], start))
    actions = parser_of(command).actions() if is_at_flag else {}  # A command takes a while to import.
    name, equals, value = start.partition("=")
    if rest and (action := actions.get(rest[-1])) and action.nargs != 0:
        return _flag_values(action, start)
    if equals and name in actions:
        return {f"{name}={word}": text for word, text in _flag_values(actions[name], value).items()}
    if start.startswith("-"):
        return {flag: describe(each) for flag, each in actions.items() if each.help != argparse.SUPPRESS}
    if equals:
        earlier = value[: max(map(value.rfind, ",[")) + 1]  # A sweep or a list may have begun.
        values = _key_values(name.lstrip("+"), value.removeprefix(earlier), rest)
        return {f"{name}={earlier}{word}": text for word, text in values.items()}
    words = _own_words(command, rest) if command else _commands(start)
    # Keys come first, since zsh goes by the first word when it decides to put no space after a `=`.
    return words if words and not start else _key_names(rest) | words


def _commands(start: str) -> Offers:
    return {name: summary(name) for name in command_names() if name.startswith(start)}


def _own_words(command: str, before: list[str]) -> Offers:
    """Return the words that the command takes one of, as `cache` takes `gc`, unless it has one."""
    words: Offers = getattr(find_command(command), "WORDS", {})
    return {} if words.keys() & before else words


def _flag_values(action: argparse.Action, start: str) -> Offers:
    if action.metavar == "STAGE":
        return _key_values("until", start, [])
    if str(action.metavar).endswith(("FILE", "DIR", "PATH")):
        return _paths(start)
    return dict.fromkeys(map(str, action.choices or ()), "")


def _key_names(before: list[str]) -> Offers:
    from pipeline.config.composition import GROUPS

    groups = {f"{group}=": f"Choose a preset of {group}." for group in GROUPS}
    return groups | {f"{name}=": key.description for name, key in _keys(before).items() if "NAME" not in name}


def _key_values(name: str, start: str, before: list[str]) -> Offers:
    from pipeline.config import files
    from pipeline.config.composition import GROUPS
    from pipeline.config.keys import describe_preset

    group = "model" if name == "speculation.model" else name
    if group in GROUPS:
        folders = [*_own_folders(before), files.BUILT_IN]
        presets = (each for each in files.names_in(folders, group) if each.startswith(start))
        paths = _paths(start) if group == "model" and start else {}
        return {each: describe_preset(folders, group, each) for each in presets} | paths
    if (key := _keys(before).get(name)) is None:
        return {}
    return _paths(start) if key.takes_text else dict.fromkeys(key.choices, "")


def _keys(before: list[str]) -> dict[str, "Key"]:
    """Return the built-in keys for the hardware that is named so far. No module of the user's is imported."""
    from pipeline.config import files
    from pipeline.config.built_in_presets import default_presets
    from pipeline.config.composition import Composer
    from pipeline.config.keys import hardware_of, hardware_section, sections
    from stages.lib.targets import target_names

    named = [word.removeprefix("hw=") for word in before if word.startswith("hw=")]
    preset = named[-1] if named else default_presets()["hw"]
    if preset in files.names_in([files.BUILT_IN], "hw"):
        target, precisions = hardware_of(preset)
        found = [*sections(Composer(), precisions), hardware_section(target)]
    else:  # Any target may be behind a sweep, or behind a preset of the user's.
        found = [*sections(Composer()), *map(hardware_section, target_names())]
    return {key.name: key for section in found for key in section.keys}


def _own_folders(before: list[str]) -> list[Path]:
    folder = common_parser().parse_known_intermixed_args(before)[0].config_dir
    return [Path(os.path.expanduser(folder))] if folder else []  # noqa: PTH111 (never raises)


def _paths(start: str) -> Offers:
    head = start[: start.rfind("/") + 1]
    folder = os.path.expanduser(head) or "."  # noqa: PTH111 (never raises)
    names = glob.glob(f"{glob.escape(start.removeprefix(head))}*", root_dir=folder)  # noqa: PTH207 (skips hidden files)
    return {head + name + "/" * os.path.isdir(Path(folder, name)): "" for name in sorted(names)}  # noqa: PTH112


def _brief(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".").replace("`", "")
