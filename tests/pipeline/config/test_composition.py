import codecs
import itertools

import pytest

from pipeline import InputError
from pipeline.config.built_in_presets import merge_built_in
from pipeline.config.composition import GROUPS, Composer
from pipeline.config.hydra_presets import merge_with_hydra
from stages.lib.settings import ModelConfig


def compose(*overrides, folder=None, name=None):
    return Composer(folder, name).request_for(overrides).config


def test_groups_and_values_compose_in_any_order():
    overrides = ["ctx_len=1024", "seq=short", "hw.num_cores=8", "hw=ai100_ultra"]
    config = compose(*overrides)
    assert (config.prefill_seq_len, config.ctx_len) == (32, 1024)
    assert (config.hw["num_cores"], config.hw["num_devices"]) == (8, 4)
    assert compose(*reversed(overrides)) == config


def test_another_source_drops_the_presets_revision():
    assert compose().model.revision is not None
    assert compose("model=Owner/Name") == compose("model.source=Owner/Name")
    assert compose("model=Owner/Name").model.revision is None
    assert compose("model=Owner/Name", "model.revision=0123").model.revision == "0123"


def test_a_typed_miniature_replaces_the_presets_model():
    assert compose("model.miniature=smollm3").model == ModelConfig(miniature="smollm3")
    assert compose("model=llama", "model.miniature=smollm3").model == ModelConfig(miniature="smollm3")


@pytest.mark.parametrize(
    "name", ["a b", "lr=0.1", "one,two", "run (2)", "[x]", "it's", "naïve 模型", "${HOME}", "a:b@c#d", "1e3"]
)
def test_a_path_works_as_the_shell_passes_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    for path in (str(tmp_path / name), f"./{name}/", name):
        config = compose(f"model={path}", f"cache.dir={tmp_path / name}")
        assert (config.model.source, config.cache.root) == (path, tmp_path / name)
        assert len(Composer().sweep([f"model={path}"], multirun=True)) == 1


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("hw.sdk_version=1.20", "sdk_version", "1.20"),
        ("hw.sdk_version=1.20.4.0", "sdk_version", "1.20.4.0"),
        ("hw.depth_first=True", "depth_first", True),
        ("hw.depth_first=yes", "depth_first", True),
        ("hw.device_ids=[0, 1]", "device_ids", [0, 1]),
        ("hw.device_ids=3", "device_ids", [3]),
        ("hw.extra_flags=[-ols=2,-user-tiled]", "extra_flags", ["-ols=2", "-user-tiled"]),
        ("hw.mos=None", "mos", None),
        ("++hw.num_cores=8", "num_cores", 8),
        ("hw.num_cores=${hw.num_devices}", "num_cores", 1),
    ],
)
def test_values_as_people_type_them(override, key, value):
    assert compose("hw=ai100", override).hw[key] == value


def test_the_built_in_presets_merge_as_hydra_merges_them():
    composer = Composer()
    models = ["gpt_oss", "qwen3_5_moe"]  # The others have the same keys as one of these or the default.
    for row in itertools.zip_longest(models, composer.presets("hw"), composer.presets("seq")):
        chosen = {group: name for group, name in zip(GROUPS, row, strict=True) if name}
        overrides = [f"{group}={name}" for group, name in chosen.items()]
        expected = merge_with_hydra(composer.folders, {"defaults": ["/config", "_self_"]}, overrides)
        assert merge_built_in(chosen) == expected | {
            "hydra": {group: expected["hydra"][group] for group in GROUPS}
        }


def test_a_sweep_takes_hydras_grammar():
    members = Composer().sweep(["hw=glob(ai100_*)", "ctx_len=range(512,1025,512)"], multirun=True)
    assert [" ".join(map(str, member)) for member in members] == [
        f"hw=ai100_{card} ctx_len={length}" for card in ("standard", "ultra") for length in (512, 1024)
    ]


YAML = "# café\ndefaults:\n  - hw: ai100\nctx_len: 1024\nhw:\n  num_cores: 8\n"


@pytest.mark.parametrize(
    "data",
    [
        YAML.encode(),
        codecs.BOM_UTF8 + YAML.replace("\n", "\r\n").encode(),
        YAML.encode("utf-16"),
        f"---\n{YAML}...\n".encode(),
        YAML.replace("\n", "  \n").rstrip().encode(),
        YAML.replace("1024", "'1024'").replace("hw: ai100", "override hw: ai100").encode(),
    ],
)
def test_a_file_as_editors_save_it(tmp_path, data):
    (tmp_path / "mine.yml").write_bytes(data)
    assert compose(folder=tmp_path, name="mine") == compose("hw=ai100", "ctx_len=1024", "hw.num_cores=8")


@pytest.mark.parametrize("start", ["", "# @package _global_", "---\r\n# Ours\r\n# @package _global_"])
def test_a_seq_preset_of_ones_own_works_however_it_starts(tmp_path, start):
    (tmp_path / "seq").mkdir()
    text = f"{start}\r\ndefaults: [short]\r\nbatch_size: 3\r\n"
    (tmp_path / "seq/mine.yaml").write_bytes(text.encode("utf-8-sig"))
    assert compose("seq=mine", folder=tmp_path) == compose("seq=short", "batch_size=3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ctx_length: 5", "Unknown key ctx_length. Did you mean ctx_len"),
        ("cache:\n  dri: x", "Unknown key cache.dri. Did you mean cache.dir"),
        ("ctx_len: 1\nctx_len: 2", "line 2.*ctx_len is set twice"),
        ("hw:\n\tthreads: 1", "line 2.*not tabs"),
        ("- ctx_len", "key: value"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: " + "[" * 50 + "]" * 50, "32 levels"),
        (
            "a: &a [1]\n"
            + "".join(f"k{n}: &{'a' * (n + 1)} [{('*' + 'a' * n + ',') * 9}]\n" for n in range(1, 12)),
            "10000 values",
        ),
        ("#" * 2**20 + "\n", "over 1.0 MB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        compose(folder=tmp_path)


@pytest.mark.parametrize(
    "overrides", [["ctx_len=range(1,1000000000000)"], ["ctx_len=range(1,100)", "batch_size=range(1,100)"]]
)
def test_a_sweep_past_the_limit_is_refused(overrides):
    with pytest.raises(InputError, match="more than 1024 builds"):
        Composer().sweep(overrides, multirun=True)


def test_an_override_leaves_the_other_uses_of_a_yaml_anchor_alone():
    hw = compose("hw=ai100", "hw.prefill.num_devices=2").hw
    assert [hw[part]["num_devices"] for part in ("prefill", "decode", "vision")] == [2, None, None]
