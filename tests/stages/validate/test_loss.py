"""A model that predicts text no better than chance fails, although transformers agrees with its program."""

import math
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download

from stages.lib.models.checkpoints.files import MINIATURE
from stages.lib.uses.generate.outputs import ReferenceIndex
from tests.support.checkpoints import miniature, pretrained, read_tensors, write_tensors

DEAD = "no better than chance"


@pytest.fixture
def unmarked(tmp_path):
    """A checkpoint of random weights that nothing marks as such."""
    (miniature_folder := miniature("llama", tmp_path)).joinpath(MINIATURE).unlink()
    return miniature_folder


def test_random_weights_fail_with_the_likely_causes_unless_they_are_meant(cli, unmarked):
    model = f"model={unmarked}", "ctx_len=32"
    ran = cli(*model, "--json")
    (built,) = ran.json["builds"]
    assert (ran.status, built["validation"]["failure"]) == (1, "chance")
    assert all(words in built["error"] for words in (DEAD, "misread", "validate.random_weights=true"))
    assert cli("generate", *model, "until=compile", "--token-ids=5").status == 1

    ran = cli("generate", *model, "validate.random_weights=true", "--token-ids=5", "--json")
    assert ran.status == 0 and DEAD in " ".join(ran.json["notes"])
    assert "random_weights" in ran.json["provenance"]["verdict"]["report"]["loss_exemption"]


def test_constant_logits_fail(cli, unmarked):
    tensors = read_tensors(unmarked)
    write_tensors(unmarked, tensors | {"model.norm.weight": 0 * tensors["model.norm.weight"]})
    report = cli(f"model={unmarked}", "ctx_len=32", "--json").json["builds"][0]["validation"]
    assert report["failure"] == "chance"
    assert report["loss"] == pytest.approx(report["chance_loss"])


def test_a_miniature_and_a_cut_model_are_exempt_and_the_report_says_so(build, unmarked):
    for overrides, words in {
        ("model=llama",): "miniature",
        (f"model={unmarked}", "model.layers=1"): "cut",
    }.items():
        report = build(*overrides, "ctx_len=32").validation
        assert words in report["loss_exemption"] and report["loss_exemption"] in report["summary"]


def test_the_loss_is_transformers_own(build, unmarked):
    built = build(f"model={unmarked}", "ctx_len=32", "precision=int4", "validate.random_weights=true")
    network, passages = pretrained(unmarked), ReferenceIndex.read(built.step("reference").path).passages
    for passage in passages:
        ids = torch.tensor([passage.token_ids])
        expected = network(ids, labels=ids).loss.item()
        assert built.validation["loss_by_kind"][passage.kind] == pytest.approx(expected, rel=1e-5)
    assert len(passages) == 4
    assert built.validation["chance_loss"] == math.log(network.config.vocab_size)


@pytest.mark.slow
def test_smollm2_with_shuffled_columns_fails(cli, tmp_path):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "model.safetensors"],
        ignore_patterns=["*/*"],
    )
    tensors = read_tensors(folder := shutil.copytree(source, tmp_path / "shuffled"))
    chance = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if "down_proj" in name):
        tensors[name] = tensors[name][:, torch.randperm(tensors[name].shape[1], generator=chance)]
    write_tensors(folder, tensors)
    ran = cli(f"model={folder}", "ctx_len=16", f"cache.dir={tmp_path / 'cache'}", "--json")
    report = ran.json["builds"][0]["validation"]
    assert (ran.status, report["failure"]) == (1, "chance")
    assert report["max_error"] < report["tolerance"]
    assert "transformers' own reading of the checkpoint's tensors" in report["covered"]
