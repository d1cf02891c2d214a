"""Each of our parsers gives back what was written, and refuses anything else with an `InputError`."""

import json
from contextlib import suppress

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import InputError
from pipeline.building.lockfile import Lockfile
from pipeline.commands.generate import token_ids
from pipeline.config import files
from pipeline.config.composition import Composer
from pipeline.config.conversion import leaves
from pipeline.config.overrides import expand
from pipeline.engine.cache.remote_files import redact
from pipeline.units import parse_duration
from stages.lib.sizes import parse_size
from tests.pipeline.strategies import documents

PIECES = [*"[]{}(),:='\"\\$ ~+-./", "a", "1", "1e9", "null", "nan", "${", "range(", "glob(", "int(", "é"]
values = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)
composer = Composer()


@settings(max_examples=400)
@given(
    st.sampled_from(["", "+", "~"]),
    st.sampled_from([*dict(leaves(composer.schema)), "cache", "hw.threads"]),
    values,
)
def test_any_override_composes_or_is_refused(prefix, key, value):
    with suppress(InputError):
        for member in composer.sweep([f"{prefix}{key}={value}"], multirun=True):
            assert isinstance(composer.compose(member).config.ctx_len, int)


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=4))
def test_numbers_come_back_from_a_sweep_a_list_and_token_ids(numbers):
    text = ",".join(map(str, numbers))
    members = expand([f"a={text}", f"b=[{text}]"], multirun=True, presets=list)
    assert [(a.value, b.value) for a, b in members] == [(number, numbers) for number in numbers]
    assert token_ids(text) == token_ids(str(numbers)) == token_ids(text.replace(",", " ")) == numbers


@given(st.dictionaries(st.text(), documents, max_size=3))
def test_yaml_comes_back_as_it_was_written(tree):
    assert files.parse(yaml.safe_dump(tree), "a file") == tree


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, *"\n\t#&*!|?", ": ", "- ", "<<", "!!int ", "0x"])).map("".join))
def test_any_text_is_a_mapping_or_is_refused(text):
    with suppress(InputError):
        assert isinstance(files.parse(text, "a file"), dict)


@given(st.integers(0, 4000), st.sampled_from(["", " "]))
def test_sizes_and_ages(number, space):
    sizes = [parse_size(f"{number}{space}{unit}") for unit in ("", "k", "MB", "GiB")]
    assert sizes == [number, number * 1024, number * 10**6, number * 2**30]
    assert [parse_duration(f"{number}{space}{unit}") for unit in ("h", "days")] == [
        number * 3600,
        number * 86400,
    ]


@given(st.sampled_from([parse_size, parse_duration, token_ids]), st.text("09.,-eGgbdi ²", max_size=5))
def test_any_text_is_a_quantity_or_is_refused(parse, text):
    with suppress(InputError):
        assert parse(text) is not None
        assert "-" not in text


@given(st.sampled_from(["format", "overrides", "revisions", "artifacts", "config_dir", "other"]), documents)
def test_any_lock_file_is_read_or_refused(tmp_path, field, value):
    fields = {"format": 1, "overrides": [], "multirun": False, "revisions": {}, "artifacts": []}
    path = tmp_path / "pipeline.lock"
    path.write_text(json.dumps(fields | {"config_dir": None, "config_name": None, field: value}))
    with suppress(InputError):
        assert isinstance(Lockfile.read(path), Lockfile)


@given(st.text("XYZ/+@:%?=", min_size=1))
def test_no_password_or_signature_survives_redaction(secret):
    assert redact(f"see s3://user:{secret}@host/path now") == "see s3://host/path now"
    assert not {*"XYZ"} & {*redact(f"https://host/path?signature={secret}")}
