"""Seven families validate on the adapter in three precisions. It takes minutes, so `make stress` runs it."""

from functools import cache

import pytest

from stages.lib.models.miniatures.writer import write_checkpoint
from tests.support.checkpoints import miniature, read_config, remove_weights

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("adapter")]
SHAPES = ("hw=gpu", "batch_size=2", "ctx_len=128", "image_sizes=[[96,128]]")
"""Chunks have their default length, and an image has more patches than that."""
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


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(("family", "expert_width"), MODELS)
def test_it_validates_with_no_node_on_the_cpu(build, checkpoint, adapter, family, expert_width, precision):
    model = f"model={checkpoint(family, expert_width)}", f"model.layers={LAYERS.get(family, 2)}"
    report = build(*model, f"precision={precision}", *SHAPES).validation
    print(f"{family} {expert_width} {precision}: {report['summary']}")
    assert report["ok"] and adapter.name in report["runner"]
    assert {"unequal rows in a batch", "a prompt of more than two chunks"} <= set(report["covered"])
    assert [note for note in report["notes"] if "WebGPU" in note] == []


def test_a_near_tie_that_fp16_turns_is_a_cost_and_no_fault(build):
    shapes = "hw=gpu", "batch_size=2", "prefill_seq_len=16", "ctx_len=256"
    report = build("model.miniature=lara_mini", *shapes).validation
    assert report["ok"] and report["max_error"] < report["tolerance"]
