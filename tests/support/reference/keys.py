"""Writes the page of config keys and presets."""

from collections.abc import Iterator
from itertools import groupby

from pipeline.config import files
from pipeline.config.built_in_presets import default_presets
from pipeline.config.composition import Composer
from pipeline.config.keys import Section, describe_preset, hardware_of, hardware_section, sections, spell
from stages.lib.settings import MAX_COUNT
from stages.lib.targets import target_names
from tests.support.reference.markdown import blocks, code, table

INTRODUCTION = f"""\
# Keys

A key says what to build, or where to run it. Give it to any [command](commands.md) as `key=value`.
`--help KEY` prints what this page says of a key or a section, and `--cfg` prints every key with its value.
`null` leaves a key without a value, and a list is written as `"key=[a,b]"`. A [preset](#presets) sets several
keys at once.

Counts such as `ctx_len` may be up to {MAX_COUNT:,}. `executor`, `jobs` and `memory_gib` hold for a whole run,
and cannot be swept."""


def page() -> str:
    composer = Composer()
    top, *others = sections(composer)
    return blocks(
        INTRODUCTION,
        _table(top),
        *(blocks(f"## {section.name}", section.description, _table(section)) for section in others),
        *(_target(composer, name) for name in target_names()),
        *_presets(composer),
    )


def _target(composer: Composer, name: str) -> str:
    section = hardware_section(name)
    offers = (own for target, own in map(hardware_of, composer.presets("hw")) if target == name)
    budgets = {f"`{each}` ({each.kl_budget:g})": None for own in offers for each in own}
    precisions = f"Its precisions, each with its default `validate.max_kl`, are {', '.join(budgets)}."
    return blocks(f"## hw={name}", section.description, precisions, _table(section))


def _table(section: Section) -> str:
    rows = []
    for parent, keys in groupby(section.keys, lambda key: key.follows and key.name.rpartition(".")[0]):
        if parent:
            first, *_ = following = list(keys)
            names = code(*(key.name.removeprefix(f"{parent}.") for key in following))
            meaning = f"{first.description} KEY is one of {names}. Null follows `{section.name}.KEY`."
            rows.append([code(f"{parent}.KEY"), code(first.spelt_default), meaning])
        else:
            rows += ([code(key.name), code(key.spelt_default), key.meaning] for key in keys)
    return table(["Key", "Default", "Meaning"], rows)


def _presets(composer: Composer) -> Iterator[str]:
    def rows(group: str, names: list[str]) -> Iterator[list[str]]:
        for name in names:
            is_default = default_presets()[group] == name
            about = describe_preset(composer.folders, group, name).removesuffix(".")
            own = _read(group, name)
            # A target's own preset holds its defaults, which are above.
            listed = {} if "target" in own else {key: own[key] for key in own if key != "defaults"}
            prefix = "" if group == "seq" else f"{group}."
            settings = code(*(f"{prefix}{key}={spell(value)}" for key, value in listed.items()))
            yield [code(f"{group}={name}"), f"{about}." + " This is the default." * is_default, settings]

    models = composer.presets("model")
    miniatures = [name for name in models if "miniature" in _read("model", name)]
    header = ["Preset", "Meaning", "Sets"]
    yield "## Presets"
    yield table(header, rows("model", [name for name in models if name not in miniatures]))
    yield f"These presets of `model` build a miniature, offline and with random weights: {code(*miniatures)}."
    yield from (table(header, rows(group, composer.presets(group))) for group in ("hw", "seq"))


def _read(group: str, name: str) -> dict:
    return files.read(files.BUILT_IN / group / f"{name}.yaml")
