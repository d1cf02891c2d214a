import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.cache.manifest import File, Manifest, ManifestError
from pipeline.graph.keys import key_of
from tests.pipeline.strategies import documents

RECIPE = {"stage": "export", "options": {"precision": "fp16"}}
FILE = File(3, "a" * 64)
FORMAT_1 = b"""{"files": {"qpc/a.bin": {"executable": false, "sha256": "%s", "size": 3}}, "format": 1,
"key": "1435fff5456f8a54", "logs": ["compile.log"],
"recipe": {"options": {"precision": "fp16"}, "stage": "export"}}"""


def test_a_manifest_of_the_first_release_still_reads():
    expected = Manifest("1435fff5456f8a54", RECIPE, {"qpc/a.bin": FILE}, ("compile.log",))
    assert Manifest.parse(FORMAT_1 % FILE.sha256.encode()) == expected


@given(st.text("ab./\\\0-", max_size=8))
def test_a_name_is_refused_or_stays_inside_its_entry(name):
    manifest = Manifest(key_of(RECIPE), RECIPE, {name: FILE})
    try:
        assert Manifest.parse(manifest.to_bytes()) == manifest
    except ManifestError:
        return
    assert Path("/entry") in Path("/entry", name).resolve().parents


@pytest.mark.parametrize("name", ["../a", "/a", "manifest.json", f"qpc-{'0' * 16}/program.json"])
def test_names_that_belong_to_others_are_refused(name):
    with pytest.raises(ManifestError, match="outside the entry"):
        Manifest.parse(Manifest(key_of(RECIPE), RECIPE, {name: FILE}).to_bytes())


@given(st.sampled_from(["format", "key", "recipe", "files", "logs"]), documents)
def test_any_field_may_hold_anything_without_a_crash(field, value):
    fields = json.loads(Manifest(key_of(RECIPE), RECIPE, {"a": FILE}).to_bytes())
    try:
        manifest = Manifest.parse(json.dumps(fields | {field: value}).encode())
    except ManifestError:
        return
    assert (manifest.key, manifest.recipe) == (key_of(RECIPE), RECIPE)
