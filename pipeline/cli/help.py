"""Answers `--help`, for the whole command line, for one command, or for some keys."""

import argparse
import textwrap
from collections.abc import Iterable, Mapping

from pipeline.cli.catalogue import command_names, find_command, summary
from pipeline.cli.console import Console
from pipeline.command_name import command_name
from pipeline.config.composition import GROUPS, Composer
from pipeline.config.keys import Key, first_sentence, hardware_section, sections
from stages.errors import InputError
from stages.lib.targets import target_names
from stages.spelling import nearest

WIDTH = 100
INTRODUCTION = """\
Build a Hugging Face checkpoint into a validated program, for a CPU, a GPU, a Hexagon NPU or Qualcomm
Cloud AI 100. Stages whose results are cached are skipped."""
EXAMPLES = {
    "": "SmolLM2-135M-Instruct, for this CPU",
    "model=qwen3_5_moe hw=ai100": "a miniature with random weights, made offline",
    "model=Owner/Name precision=int4": "any Hub id or folder",
    "-m ctx_len=1024,4096": "a sweep, which exports once",
    "plan model=qwen3_5_35b_a3b hw=ai100_ultra": "",
    "evaluate precision=int4 evaluate.data=chats.jsonl": "",
    'generate --prompt "What is a build system?"': "",
    "chat --program my-pack": "a conversation with what `pack --out my-pack` wrote",
}
ENVIRONMENT = {
    "PIPELINE_CACHE": "This is the cache's folder, unless `cache.dir` names one. On a node of a Ray cluster, "
    "it wins over `cache.dir`.",
    "PIPELINE_API_KEY": "`serve` demands this key of clients. Several go on a line each.",
    "PIPELINE_THREADS": "No more than this many cores are used, unless `hw.threads` asks for more.",
    "HF_TOKEN": "This token opens private and gated models on the Hub. The other settings of huggingface_hub "
    "apply too, such as `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, its timeouts and the usual proxies.",
    "HF_HUB_OFFLINE": "With 1, the Hub is not asked, and only what is downloaded can be built.",
    "RAY_ADDRESS": "`executor=ray` uses this cluster. Without it, that is the last one started on this "
    "machine. `local` is refused.",
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "With 1, `hw=gpu` takes an adapter that the processor emulates. "
    "Unlike the key for that, it also holds for `load_program`.",
    "CC": "Installing from source compiles the CPU kernels with this C compiler. Without it, that is `cc`.",
}
EXIT_STATUSES = {
    0: "It is done.",
    1: "A stage, a validation or a check failed, a budget was missed, a program is known to be wrong, or the "
    "disk is too small.",
    2: "The configuration or the input is bad. A sweep ends so only if that caused every failure.",
    130: "It was interrupted, by Ctrl-C, SIGTERM or SIGHUP. Finished stages stay cached.",
}


def show_help(arguments: argparse.Namespace, console: Console) -> int:
    composer = Composer(arguments.config_dir)
    if arguments.topics:
        parts = [text for topic in arguments.topics for text in _about_keys(composer, topic)]
    elif arguments.command:
        parts = _about_command(composer, arguments.command, arguments.parser)
    else:
        parts = _overview(composer, arguments.parser)
    console.say("\n\n".join(filter(None, parts)))
    return 0


def _overview(composer: Composer, parser: argparse.ArgumentParser) -> list[str]:
    name, options = command_name(), parser.format_help().rstrip()
    top, *others = sections(composer)
    keys = {key.name: first_sentence(key.description) for key in top.keys}
    keys |= {f"{section.name}.KEY": first_sentence(section.description) for section in others}
    keys["hw.KEY"] = "These keys belong to the hardware that `hw=PRESET` chooses."
    examples = (f"  {name} {words:<34}{meaning}".rstrip() for words, meaning in EXAMPLES.items())
    return [
        INTRODUCTION,
        f"usage: {name} [COMMAND] [key=value ...] [options]",
        _listing(
            "commands (build is the default; each has a --help of its own)",
            {command: summary(command) for command in command_names()},
        ),
        _listing(
            "presets (model= also takes a Hub id or a folder)",
            {f"{group}=": " ".join(composer.presets(group)) for group in GROUPS},
        ),
        _listing("keys (--help KEY describes one or a section, and --cfg shows their values)", keys),
        options[options.index("options:") :],
        _listing("environment", {variable: first_sentence(text) for variable, text in ENVIRONMENT.items()}),
        _listing("exit status", {str(status): text for status, text in EXIT_STATUSES.items()}),
        "\n".join(["examples:", *examples]),
    ]


def _about_command(composer: Composer, name: str, parser: argparse.ArgumentParser) -> list[str]:
    """A command's help also has the config's section of the same name."""
    command = find_command(name)
    keys = [key for section in sections(composer) if section.name == name for key in section.keys]
    return [
        parser.format_help().rstrip(),
        _listing("words", getattr(command, "WORDS", {})),
        _listing("keys", {key.name: _explain(key) for key in keys}),
        getattr(command, "EPILOG", ""),
    ]


def _about_keys(composer: Composer, topic: str) -> list[str]:
    """Describe the key of that name, or all those of the section."""
    groups = [("keys", section) for section in sections(composer)]
    groups += [(f"keys of hw={target}", hardware_section(target)) for target in target_names()]
    parts = []
    for title, section in groups:
        keys = [key for key in section.keys if f"{key.name}.".startswith(f"{topic}.")]
        parts += [_wrap(section.description)] * (section.name == topic)
        parts += [_listing(title, {key.name: _explain(key) for key in keys})] * bool(keys)
    if topic in GROUPS:
        parts.append(_listing("presets", {f"{topic}=": " ".join(composer.presets(topic))}))
    if not parts:
        _refuse_topic(topic, (key.name for _, section in groups for key in section.keys))
    return parts


def _refuse_topic(topic: str, keys: Iterable[str]) -> None:
    match = nearest(topic, [*command_names(), *keys])
    remedy = f"Did you mean {match}?" if match else f"See `{command_name()} --help`."
    raise InputError(f"There is no command or key {topic!r}. {remedy}")


def _explain(key: Key) -> str:
    return (
        f"{key.meaning} The default is `{key.spelt_default}`.".lstrip() if key.spelt_default else key.meaning
    )


def _listing(title: str, entries: Mapping[str, str]) -> str:
    """Return a title over two columns. A name that is too long for its column gets a line to itself."""
    if not entries:
        return ""
    margin = " " * min(max(map(len, entries)) + 4, 24)
    lines = [f"{title}:"]
    for name, text in entries.items():
        head, body = f"  {name}  ", _wrap(text, margin)
        lines.append(head + body[len(head) :] if len(head) <= len(margin) else f"{head.rstrip()}\n{body}")
    return "\n".join(lines)


def _wrap(text: str, margin: str = "") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
