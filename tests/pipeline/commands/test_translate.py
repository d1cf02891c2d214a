"""`translate` prints overrides that a shell passes on whole, and that compose to what the call asked for."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.composition import Composer
from pipeline.config.overrides import written
from stages.lib.targets.ai100.qefficient.keywords import ROWS

COMPOSER = Composer()


def composed(overrides):
    return COMPOSER.request_for(overrides).config


@pytest.fixture
def translated(cli, tmp_path):
    """Return the config that the printed line gives when it is pasted into a shell, and the run."""

    def run(*words, **keywords):
        ran = cli("translate", "--keywords", json.dumps(keywords), *words)
        assert ran.stdout.count("\n") == 1, ran.stderr
        shell = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {ran.stdout}"], cwd=tmp_path)
        assert not list(tmp_path.iterdir())
        return composed(shell.decode().split("\0")[:-1]), ran

    return run


def test_a_call_for_a_vision_model_composes(translated):
    config, ran = translated(
        "model=qwen3_vl_moe",
        prefill_seq_len=64,
        ctx_len=8192,
        full_batch_size=4,
        kv_cache_batch_size=None,
        num_devices=4,
        height=[240, 354],
        width=[360, 536],
        mxfp6_matmul=True,
        mxint8_kv_cache=False,
        aic_enable_depth_first=False,
        comp_ctx_lengths_decode=[1024, 2048],
        node_precision_info="nodes.yaml",
        allow_mxint8_mdp_io=True,
        ols=2,
        layerwise=True,
        qaic_config={
            "enable_blocking": True,
            "num_kv_blocks": 8,
            "head_block_size": 2,
            "include_sampler": True,
        },
    )
    assert ran.status == 0 and "layerwise: Nothing to set" in ran.stderr
    assert (config.prefill_seq_len, config.ctx_len, config.full_batch_size) == (64, 8192, 4)
    assert (config.precision, config.model.miniature) == ("mxfp6", "qwen3_vl_moe")
    assert (config.image_sizes, config.comp_ctx_lengths) == (((240, 360), (354, 536)), (1024, 2048))
    expected = {"num_devices": 4, "depth_first": False, "mxint8_kv_cache": False, "sampler": "device"}
    expected |= {"attention_block_size": 1024, "head_block_size": 2, "fp32_nodes": ["auto"]}
    expected |= {"extra_flags": ["-allow-mxint8-mdp-io", "-ols=2"]}
    assert json.loads(json.dumps(config.hw)).items() >= expected.items()


def test_the_calls_for_prefill_and_decode_join_into_one_build(cli):
    calls = (
        {"prefill_only": True, "prefill_seq_len": 64, "num_devices": 4, "mdp_num_partitions": 2},
        {"prefill_seq_len": 1, "num_devices": 2, "skip_vision": True, "kv_cache_prefix": "vllmKvCache"},
    )
    printed = (cli("translate", "--keywords", json.dumps(call), "--json").json["overrides"] for call in calls)
    config = composed([override for overrides in printed for override in overrides])
    assert (config.mode, config.prefill_seq_len, config.model.vision) == ("disaggregated", 64, None)
    assert [config.hw[part]["num_devices"] for part in ("prefill", "decode")] == [4, 2]
    assert (config.hw["prefill"]["partitions"], config.hw["state_tag"]) == (2, "vllmKvCache")


def test_a_tower_alone_in_bf16_drops_what_only_the_language_half_takes(translated):
    chip = {"aic_hw_version": "ai200", "torch_dtype": "torch.bfloat16", "mxfp6_matmul": True}
    config, ran = translated(skip_lang=True, full_batch_size=4, img_size=336, **chip)
    assert (config.model.use, config.full_batch_size, config.precision) == ("encode_images", None, "bf16")
    assert (ran.status, config.hw["chip"], config.image_sizes) == (0, "ai200", ((336, 336),))


def test_what_we_lack_is_named_and_the_rest_is_still_printed(translated):
    config, ran = translated(ctx_len=256, enable_qnn=True, kv_offload=False, ctx_length=9, onnx_path=None)
    assert (ran.status, config.ctx_len) == (1, 256) and ran.stderr.count("We lack") == 2
    assert "We lack enable_qnn. QNN is" in ran.stderr and "Did you mean ctx_len?" in ran.stderr


def test_every_keyword_of_the_table_gives_overrides_that_are_accepted(cli):
    values = {"aic_hw_version": "ai200", "ctx_len": 512, "mdp_num_partitions": 1, "gguf_file": "a.gguf"}
    sides = {"height": ["width"], "width": ["height"]}
    examples = {int: 2, list: [2], bool: True, str: "target", object: True}
    for keyword, kind in (pair for row in ROWS for pair in row.keywords.items()):
        call = {keyword: values.get(keyword, examples[kind])}
        ran = cli("translate", "--keywords", json.dumps(call | dict.fromkeys(sides.get(keyword, ()), 2)))
        assert ran.status == 0 and (ran.stdout != "hw=ai100\n" or keyword in ran.stderr), ran.stderr


def test_text_stays_text_through_the_shell_and_the_grammar(translated):
    text = """a b,'c' "d" $(touch x) `touch y` ${oc.env:HOME} \\ !! ~ * ] é"""
    config, _ = translated(pretrained_model_name_or_path=text, stats_file=text, kv_cache_prefix="007")
    assert (config.model.source, *config.hw["extra_flags"]) == (text, f"-stats-file={text}")
    assert config.hw["state_tag"] == "007"


@settings(max_examples=60)
@given(st.lists(st.text("""a1 ,:='"\\${}[]()""", min_size=1, max_size=6), max_size=3))
def test_a_written_override_reads_back_as_its_value(items):
    config = composed(["hw=ai100", written("hw.extra_flags", items)])
    assert list(config.hw["extra_flags"]) == items


def test_a_file_is_read_as_windows_saves_it(cli, tmp_path):
    (path := tmp_path / "call.json").write_text('{\r\n "ctx_len": 256\r\n}', "utf-16")
    assert cli("translate", "--keywords", path).stdout == "hw=ai100 ctx_len=256\n"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ("{'ctx_len': True}", "is not JSON"),
        ("[1]", "one object"),
        ("ctx_len=4", "Give a file, or JSON"),
        ('{"ctx_len": "4096"}', "Give a whole number"),
        ('{"height": [1, 2], "width": 3}', "as many of each"),
        ('{"a b": 1}', "is no keyword"),
        ('{"x": "a\\u001b[2J"}', "control character"),
        ('{"qaic_config": 3}', "must be an object"),
        ('{"num_cores": 99}', "hw.num_cores is 99"),
        ('{"skip_lang": true, "skip_vision": true}', "nothing to build"),
    ],
)
def test_bad_input_is_refused_and_prints_no_overrides(cli, keywords, words):
    ran = cli("translate", "--keywords", keywords)
    assert (ran.status, ran.stdout) == (2, "") and words in ran.stderr
