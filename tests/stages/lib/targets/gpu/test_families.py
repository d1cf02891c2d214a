"""Seven families validate on the adapter in three precisions and four chunks. `make stress` runs it."""

from functools import cache

import pytest

from stages.lib.models.miniatures.writer import write_checkpoint
from stages.lib.probes.inputs import LONG_PROMPT
from tests.support.checkpoints import miniature, read_config, remove_weights

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("adapter")]
SHAPES = ("hw=gpu", "batch_size=2", "image_sizes=[[96,128]]")
CONTEXTS = {1: 64, 31: 128, 32: 128, 256: 288}
"""Each length of chunk has a context in which the longest probe takes several."""
DENSE = ("llama", "qwen2", "gemma3_text")
MIXTURES = ("gpt_oss", "qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe")
MODELS = [(name, None) for name in DENSE] + [(name, width) for width in (96, 128) for name in MIXTURES]
LAYERS = {"qwen3_5_moe": 3}
"""The others have one of each kind among their first two layers."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(family, expert_width):
        folder = miniature(family, tmp_path_factory.mktemp(family))
        if expert_width:
            config = read_config(folder)
            text = config.get("text_config", config)
            text["intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"] = expert_width
            remove_weights(folder)
            write_checkpoint(config, folder)
        return folder

    return write


@pytest.mark.parametrize("chunk", CONTEXTS)
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(("family", "expert_width"), MODELS)
def test_it_validates_with_no_node_on_the_cpu(
    build, checkpoint, adapter, family, expert_width, precision, chunk
):
    model = f"model={checkpoint(family, expert_width)}", f"model.layers={LAYERS.get(family, 2)}"
    report = build(
        *model, f"precision={precision}", *SHAPES, f"prefill_seq_len={chunk}", f"ctx_len={CONTEXTS[chunk]}"
    ).validation
    print(f"{family} {expert_width} {precision} {chunk}: {report['summary']}")
    assert report["ok"] and adapter.name in report["runner"]
    assert "unequal rows in a batch" in report["covered"]
    assert ("a prompt of more than two chunks" in report["covered"]) == (2 * chunk < LONG_PROMPT)
    assert [note for note in report["notes"] if "WebGPU" in note] == []


def test_a_near_tie_that_fp16_turns_is_a_cost_and_no_fault(build):
    shapes = "hw=gpu", "batch_size=2", "prefill_seq_len=16", "ctx_len=256"
    report = build("model.miniature=lara_mini", *shapes).validation
    assert report["ok"] and report["max_error"] < report["tolerance"]


def test_keys_and_values_in_fp16_validate_in_a_window_and_in_a_whole_cache(build, checkpoint):
    model = f"model={checkpoint('gpt_oss', 128)}", "model.layers=2"
    report = build(*model, *SHAPES, "prefill_seq_len=48", "ctx_len=128", "hw.fp16_kv_cache=true").validation
    assert report["ok"] and [note for note in report["notes"] if "WebGPU" in note] == []
