"""Qwen3.5's own draft head, on a miniature that has learnt a toy language together with its head."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers.modeling_layers import MtpLayer

import pipeline
from stages.lib.ir import relowering
from stages.lib.ir.weight_table import WeightTable
from stages.lib.targets.cpu.library import OWN_HEAD
from stages.lib.uses.generate import wrappers
from tests.stages.lib.runtime.speculation.guessing import FixedCosts
from tests.stages.lib.targets.cpu.operators import needs_our_kernels
from tests.support.checkpoints import pretrained, read_tensors, resized, write_tensors
from tests.support.packed import PRESETS
from tests.support.seeded import write_seeded

pytestmark = needs_our_kernels
FIRST, WORDS, LENGTH = 100, 5, 12
SETTINGS = "seq=short", "validate.random_weights=true"
PUBLISHED = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def sentences(length):
    """Each word is the sum of the two before it, so the head needs both of its inputs."""
    rows = [[first, second] for first in range(WORDS) for second in range(WORDS) if first or second]
    for row in rows:
        while len(row) < length:
            row.append((row[-1] + row[-2]) % WORDS)
    return FIRST + torch.tensor(rows)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It is trained and saved with none of our code, under the published names and with fused experts."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "linear_num_value_heads": 2}
    folder = resized("qwen3_5_moe_text", tmp_path_factory.mktemp("trained"), **layers, **sizes)
    torch.manual_seed(0)
    model, ids = pretrained(folder), sentences(LENGTH)
    head = MtpLayer(model.config, type(model.model.layers[1]), type(model.model.norm), layer_idx=1)
    head.mtp_block.load_state_dict(model.model.layers[1].state_dict())
    positions, mask = torch.arange(LENGTH - 2)[None], torch.full((LENGTH - 2,) * 2, -torch.inf).triu(1)
    optimiser = torch.optim.Adam([*model.parameters(), *head.parameters()], 3e-3)
    for _ in range(30):
        hidden = model.model(ids, use_cache=False).last_hidden_state
        following = model.model.embed_tokens(ids[:, 1:-1])
        angles = model.model.rotary_emb(following, positions.expand(3, 1, -1))
        guessed = head(following, hidden[:, :-2], angles, mask, positions, None)
        logits = model.lm_head(torch.cat([hidden[:, 1:-1], guessed]))
        torch.nn.functional.cross_entropy(logits.mT, ids[:, 2:].repeat(2, 1)).backward()
        optimiser.step()
        optimiser.zero_grad()
    parts = ((name.partition("."), tensor) for name, tensor in head.state_dict().items())
    write_tensors(folder, model.state_dict() | {f"mtp.{PUBLISHED[a]}.{b}": x for (a, _, b), x in parts})
    return folder


def opened(built, **options):
    return pipeline.load_program(built.programs["lang_qpc_path"], **options)


def test_most_guesses_of_a_trained_head_are_accepted_from_its_pack(cli, trained, tmp_path):
    asked = f"model={trained}", *SETTINGS, "precision=int8", "speculation.method=mtp"
    assert cli("pack", *asked, "--out", tmp_path / "pack").status == 0
    (graph,) = (tmp_path / "pack").rglob(OWN_HEAD)
    assert b"lm_head.weight.draft" in graph.read_bytes()
    assert_most_guesses_accepted(tmp_path / "pack")


@pytest.mark.slow
def test_on_a_card_the_head_is_a_program_on_the_cores_that_the_model_leaves(cli, sdk, trained, tmp_path):
    sdk.plug_in()
    card = "hw=ai100", "full_batch_size=2", "hw.num_cores=12", f"hw.sdk_root={sdk.root}"
    ran = cli(
        "pack", f"model={trained}", *SETTINGS, *card, "speculation.method=mtp", "--out", tmp_path / "pack"
    )
    assert ran.status == 0, ran.stderr
    assert {"-aic-num-cores=12", "-aic-num-cores=4"} < {word for call in sdk.calls for word in call}
    assert_most_guesses_accepted(tmp_path / "pack", sdk_root=str(sdk.root))
    assert any("previous_hidden_states" in names for _, names in sys.modules["qaicrt"].transfers[-20:])


def assert_most_guesses_accepted(pack, **options):
    assert "the draft head's logits" in json.loads((pack / "validation.json").read_text())["covered"]
    with pipeline.load_program(pack, **options) as program:
        assert program.speculation == ("mtp",)
        # So small a model costs little more than its head, which a clock would soon find out.
        program.speculator.costs = FixedCosts(per_token=0.3, drafting=0.1)
        rows = sentences(LENGTH).tolist()
        outputs = program.generate([row[:3] for row in rows], max_new_tokens=LENGTH - 3).outputs
    assert [output.token_ids for output in outputs] == [row[3:] for row in rows]
    accepted, checked = np.sum([(each.accepted_tokens, each.draft_tokens) for each in outputs], axis=0)
    assert accepted > 0.6 * checked and accepted > len(rows) * (LENGTH - 3) / 3


def test_the_head_shares_the_embedding_and_guesses_with_a_coarser_output_matrix(build, trained):
    def names(method):
        built = build(
            f"model={trained}", *SETTINGS, "precision=int8", "until=export", f"speculation.method={method}"
        )
        return [stored.weight.name for stored in WeightTable.read(built.step("export", "lang").path).weights]

    with_head, without = names("auto"), names("lookup")
    assert with_head[: len(without)] == without
    assert {name.partition(".")[0] for name in with_head[len(without) : -1]} == {"mtp"}
    assert with_head[-1] == "lm_head.weight.draft"


def swap_the_inputs(monkeypatch):
    def swapped(model):
        head = make(model)
        head.config.mtp_hidden_states_first = True
        return head

    make = wrappers.empty_head
    monkeypatch.setattr(wrappers, "empty_head", swapped)


def skip_the_final_norm(monkeypatch):
    def before_the_norm(graph):
        return next(value for value in find(graph).producer().inputs if value is not None)

    find = relowering._final_hidden
    monkeypatch.setattr(relowering, "_final_hidden", before_the_norm)


@pytest.mark.parametrize("plant", [swap_the_inputs, skip_the_final_norm])
def test_a_fault_that_would_show_only_as_slowness_fails_validation(
    build, trained, plant, monkeypatch, tmp_path
):
    plant(monkeypatch)
    with pytest.raises(pipeline.ValidationError, match="The draft head's logits differ from transformers'"):
        build(f"model={trained}", *SETTINGS, f"cache.dir={tmp_path}")


def test_a_quantised_checkpoints_head_is_built(build, trained, tmp_path):
    folder = write_seeded(
        trained, tmp_path / "quantised", quantise=next(name for name in PRESETS if "fp8" in name)
    )
    assert any(name.startswith("mtp.") and "scale" in name for name in read_tensors(folder))
    assert (
        "the draft head's logits"
        in build(f"model={folder}", *SETTINGS, "precision=int8").validation["covered"]
    )


def test_the_stock_operators_run_without_the_head(build, trained):
    built = build(f"model={trained}", *SETTINGS, "precision=int8", "speculation.method=mtp")
    with opened(built, kernels="stock") as program:
        assert program.speculation == () and "runs only on our kernels" in program.notes[-1]
    with pytest.raises(pipeline.InputError, match="mtp is not supported"):
        opened(built, kernels="stock", speculation="mtp")


def test_a_head_that_is_not_whole_is_set_aside_and_cannot_be_asked_for(build, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "damaged")
    write_tensors(folder, {name: x for name, x in read_tensors(folder).items() if name != "mtp.fc.weight"})
    assert "it lacks a tensor" in build(f"model={folder}", "until=load").notes[-1]
    with pytest.raises(pipeline.InputError, match="that holds its draft head"):
        build(f"model={folder}", "speculation.method=mtp")
