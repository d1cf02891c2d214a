"""Adapters that each request chooses. peft writes them, and its unmerged model says what they compute."""

import io
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import pipeline
from stages.errors import InputError, ValidationError
from stages.lib.ir.factors import read_factors
from stages.lib.targets.cpu import attaching
from stages.lib.targets.cpu.compilation import native_sets
from tests.pipeline.server.running import in_thread
from tests.stages.lib.runtime.speculation.guessing import FixedCosts
from tests.support import checkpoints
from tests.support.adapters import logits, write_adapter
from tests.support.hub import NAME, serving
from tests.support.quantised import quantised

SMALL = ("prefill_seq_len=16", "ctx_len=128", "full_batch_size=4")
PROMPT = [3, 7, 11, 500, 20, 9, 100, 5, 6, 77] * 4
NEW = 10
KINDS = {
    "sql": {"target_modules": "all-linear"},
    "chat": {"target_modules": ["k_proj", "up_proj"], "r": 19, "use_rslora": True},
    "last": {"layers_to_transform": [1], "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 20}},
}
FEW = dict.fromkeys(range(3), 30.0)
"""With this bias an answer keeps to tokens of its prompt, so that looking them up gives guesses."""
MIXED = ["sql", None, "chat", "last"]


@dataclass
class Tuned:
    """A base, some adapters for it, and peft's model of each."""

    base: Path
    folders: dict
    models: dict

    @classmethod
    def write(cls, folder, model_type, kinds, **config):
        base = checkpoints.resized(model_type, folder, **config)
        folders = {name: folder / name for name in kinds}
        models = {
            name: write_adapter(base, folders[name], seed=seed, **settings)
            for seed, (name, settings) in enumerate(kinds.items())
        }
        return cls(base, folders, models | {None: checkpoints.pretrained(base)})

    def overrides(self, *names):
        listed = ", ".join(f"{name}: {self.folders[name]}" for name in names or self.folders)
        return f"model={self.base}", f"model.adapters={{{listed}}}", *SMALL

    def tokens(self, name, prompt=PROMPT):
        ids = list(prompt)
        for _ in range(NEW):
            ids.append(int(logits(self.models[name], [ids]).argmax()))
        return ids[len(prompt) :]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    config = {"num_hidden_layers": 2, "layer_types": None}
    return Tuned.write(tmp_path_factory.mktemp("tuned"), "qwen2", KINDS, **config)


@pytest.fixture(scope="module")
def built(build, tuned):
    return build(*tuned.overrides())


def path_of(build):
    return build.programs["lang_qpc_path"]


def answers(program, adapters, prompt=PROMPT, **options):
    prompts = [prompt] * len(adapters)
    return program.generate(
        prompts, adapter=adapters, max_new_tokens=NEW, ignore_stop=True, **options
    ).outputs


def assert_pefts_tokens(program, tuned, adapters=MIXED):
    expected = [tuned.tokens(name) for name in adapters]
    assert len({tuple(each) for each in expected}) == len(adapters)
    assert [output.token_ids for output in answers(program, adapters)] == expected


def ran(build):
    return {step.label for step in build.stages if step.status == "built"}


def test_three_adapters_and_the_base_in_one_batch_each_get_pefts_tokens(built, tuned):
    assert {f"the adapter {name}" for name in KINDS} < {*built.validation["covered"]}
    with pipeline.load_program(path_of(built)) as program:
        assert program.adapters == ("chat", "last", "sql")
        assert_pefts_tokens(program, tuned)
        together = program.logits([PROMPT] * 4, adapter=MIXED)
        for name, row in zip(MIXED, together, strict=True):
            np.testing.assert_allclose(row, logits(tuned.models[name], [PROMPT])[0], atol=1e-4)
            np.testing.assert_array_equal(program.logits([PROMPT], adapter=name)[0], row)
        with pipeline.load_program(built.step("compile").path) as base:
            np.testing.assert_array_equal(base.logits([PROMPT])[0], together[1])


@pytest.mark.slow
def test_they_get_them_on_the_stand_in_card_through_lora_ids(build, tuned, sdk):
    sdk.plug_in()
    built = build(*tuned.overrides(), "hw=ai100", f"hw.sdk_root={sdk.root}")
    with pipeline.load_program(path_of(built), sdk_root=str(sdk.root)) as program:
        assert "Cloud AI 100" in program.runner
        assert "lora_ids" in program.bundle.main_spec.interface.names
        assert_pefts_tokens(program, tuned)
        assert_pefts_tokens(program, tuned, MIXED[::-1])  # Each slot now holds another adapter's prefix.
    ids = json.loads((path_of(built) / "adaptername_to_id.json").read_bytes())
    assert (ids, len(sdk.calls)) == ({"chat": 1, "last": 2, "sql": 3}, 1)


def test_a_request_picks_one_by_its_model(built):
    with pipeline.load_program(path_of(built)) as program, in_thread(program) as server:
        listed = {entry["id"]: entry["parent"] for entry in server.fetch("/v1/models")[1]["data"]}
        assert listed == {"tiny": None} | dict.fromkeys(KINDS, "tiny")
        asked = {"prompt": PROMPT, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
        replies = [server.fetch("/v1/completions", asked | {"model": name or "tiny"})[1] for name in MIXED]
        texts = [reply["choices"][0]["text"] for reply in replies]
        assert texts == [output.text for output in answers(program, MIXED)] and len(set(texts)) == len(MIXED)


def test_chat_takes_the_flag(cli, built, monkeypatch):
    def reply(*flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
        return cli("chat", "--program", path_of(built), "--temperature=0", "--max-new-tokens=8", *flags)

    base, adapted = reply(), reply("--adapter", "sql")
    assert (base.status, adapted.status) == (0, 0) and base.stdout != adapted.stdout
    assert "Talking to" not in (refused := reply("--adapter", "nope")).stderr and refused.status == 2


def test_a_prefix_is_reused_only_with_the_same_adapter(built, tuned):
    with pipeline.load_program(path_of(built)) as program:
        for is_second in (False, True):
            for name in MIXED:
                (output,) = answers(program, [name])
                assert (output.cached_tokens > 0, output.token_ids) == (is_second, tuned.tokens(name))


@pytest.mark.parametrize("hw", ["cpu", pytest.param("ai100", marks=pytest.mark.exhaustive)])
def test_guessing_ahead_gives_the_same_tokens(build, tuned, hw):
    outputs, built = {}, build(*tuned.overrides(), *["hw=ai100", "speculation.method=lookup"] * (hw != "cpu"))
    for method in ("off", "lookup"):
        with pipeline.load_program(built.step("attach").path, speculation=method) as program:
            if program.speculator:
                program.speculator.costs = FixedCosts()
            outputs[method] = answers(program, MIXED, list(range(100)), logprobs=0, logit_bias=FEW)
    assert all(output.draft_tokens for output in outputs["lookup"])
    for guessed, plain in zip(*outputs.values(), strict=True):
        assert guessed.token_ids == plain.token_ids
        figures = ([each.logprob for each in output.logprobs] for output in (guessed, plain))
        np.testing.assert_allclose(*figures, rtol=0, atol=0 if hw == "cpu" else 1e-4)


def test_a_new_adapter_builds_nothing_of_the_base_again(build, built, tuned, tmp_path):
    write_adapter(tuned.base, tmp_path, seed=9)
    more = build(*tuned.overrides(), f"model.adapters.new={tmp_path}")
    assert ran(more) == {"adapter new", "attach lang", "adapter_reference new", "adapter_validate"}
    assert not ran(build(f"model={tuned.base}", *SMALL))


def test_a_pack_carries_the_adapters_and_checks_them_on_other_kernels(cli, built, tuned, tmp_path):
    pack = tmp_path / "pack"
    assert cli("pack", *tuned.overrides(), "--out", pack).status == 0
    provenance = json.loads((pack / "provenance.json").read_bytes())
    assert {name: each["id"] for name, each in provenance["adapters"].items()} == {
        name: name for name in KINDS
    }
    assert len(json.loads((pack / "probe.json").read_bytes())["adapters"]) == 3
    asked = (
        "generate",
        "--program",
        pack,
        "--token-ids",
        ",".join(map(str, PROMPT)),
        "--ignore-stop",
        "--json",
    )
    answered = cli(*asked, "--max-new-tokens", NEW, "--adapter", "sql", f"hw.kernels={native_sets()[-1]}")
    assert answered.json["outputs"][0]["token_ids"] == tuned.tokens("sql")
    assert "no adapter 'slq'. Did you mean sql?" in cli(*asked, "--adapter", "slq").stderr
    assert "Only our kernels apply the adapters" in cli(*asked, "hw.kernels=stock").stderr


@pytest.mark.slow
def test_a_remote_a_lock_and_gc_carry_them(cli, built, tuned, tmp_path):
    remote, lock = f"cache.remote={tmp_path / 'remote'}", tmp_path / "pipeline.lock"
    assert cli("lock", *tuned.overrides(), remote, "--lock-file", lock).status == 0
    other = f"cache.dir={tmp_path / 'other'}"
    (fetched,) = pipeline.build(remote, other, locked=lock).builds
    assert fetched.ok and {step.status for step in fetched.stages} == {"fetched"}
    with pipeline.load_program(path_of(fetched)):
        assert cli("cache", "gc", "--max-size", "0", other).status == 0
    with pipeline.load_program(path_of(fetched)) as program:
        assert_pefts_tokens(program, tuned)
    swapped = f"model.adapters.sql={tuned.folders['chat']}"
    assert "adapter sql does not match" in pipeline.build(swapped, locked=lock).builds[0].error


def test_a_lock_pins_the_commit_of_an_adapter_on_the_hub(cli, built, tuned, tmp_path, monkeypatch):
    lock, settings = tmp_path / "pipeline.lock", (f"model={tuned.base}", *SMALL, "until=adapter")
    with serving(tuned.folders["sql"], tmp_path / "hub", monkeypatch) as hub:
        adapter = f"model.adapters.sql={{source: {NAME}, revision: v2}}"
        assert cli("lock", *settings, adapter, "--lock-file", lock).status == 0
    assert json.loads(lock.read_bytes())["revisions"] == {f"{NAME}@v2": hub.commit}


def test_a_program_that_applies_an_adapter_wrongly_fails_and_is_refused(tuned, built, tmp_path, monkeypatch):
    right = attaching._in_blocks
    monkeypatch.setattr(attaching, "_in_blocks", lambda x: right(x._replace(steps=1.001 * x.steps)))
    (failed,) = pipeline.build(*tuned.overrides("chat")).builds
    assert "of the probe 'the adapter chat'" in failed.error and not failed.validation["ok"]
    assert failed.validation["noise"] < 1e-5  # An error so small could be rounding, so that was measured.
    with pytest.raises(ValidationError, match="the adapter chat"):
        pipeline.load_program(path_of(failed))
    pipeline.load_program(failed.step("compile").path).close()


def refusal(tuned, folder, *overrides):
    settings = f"model={tuned.base}", f"model.adapters.odd={folder}", "until=adapter"
    (build,) = pipeline.build(*settings, *overrides).builds
    assert build.ok or isinstance(build.failure, InputError)
    return build.error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "rescales model.layers.0.self_attn.k_proj.weight (use_dora)"),
        ({"modules_to_save": ["input_layernorm"]}, "replaces all of model.layers.0.input_layernorm.weight"),
        ({"target_modules": ["q_proj"], "lora_bias": True}, "trains model.layers.0.self_attn.q_proj.bias"),
        (
            {"target_modules": ["lm_head"], "saving": {"save_embedding_layers": False}},
            "changes lm_head.weight",
        ),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tuned, tmp_path, settings, cause):
    write_adapter(tuned.base, tmp_path, **settings)
    assert refusal(tuned, tmp_path).startswith(f"model.adapters.odd: The adapter {cause}")


@pytest.mark.slow
def test_int8_factors_keep_pefts_update_within_a_hundredth(build, tuned):
    built = build(*tuned.overrides("sql"), "precision=int4")
    assert built.validation["adapter_error"] < 1e-4
    for update, a, b in read_factors(built.step("adapter").path):
        module = tuned.models["sql"].base_model.model.get_submodule(update.parameter.removesuffix(".weight"))
        expected = module.get_delta_weight("default").detach().numpy()
        error = np.linalg.norm(update.scale * b.floats() @ a.floats() - expected)
        assert a.values.dtype == np.int8 and error < 0.01 * np.linalg.norm(expected)


def test_factors_that_are_not_finite_are_refused(tuned, tmp_path):
    weights = shutil.copytree(tuned.folders["chat"], tmp_path / "copy") / "adapter_model.safetensors"
    save_file({name: torch.full_like(x, torch.nan) for name, x in load_file(weights).items()}, weights)
    assert "are not finite" in refusal(tuned, weights.parent)


def test_a_copy_of_the_tokenizer_is_taken_but_another_template_is_not(tuned, tmp_path):
    folder = shutil.copytree(tuned.folders["chat"], tmp_path / "copy")
    AutoTokenizer.from_pretrained(tuned.base).save_pretrained(folder)
    assert refusal(tuned, folder) is None
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "has its own chat template" in refusal(tuned, folder)
    assert refusal(tuned, f"{{source: {folder}, base_tokenizer: true}}") is None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["hw=gpu", "model.adapters.a=x/y"], "model.adapters is not supported on gpu"),
        (["hw=hexagon", "model.adapters.a=x/y"], "model.adapters is not supported on hexagon"),
        (["model.adapters={a/b: x/y}"], "model.adapters"),
        (["model.adapters={1: x/y}"], "has the name 1"),
        (["model.adapters.a=''"], "model.adapters.a names no adapter"),
        (["model.adapters=x/y"], "Set model.adapters.KEY"),
    ],
)
def test_bad_settings_are_refused(overrides, cause):
    with pytest.raises(InputError, match=cause):
        pipeline.build("model=llama", *overrides)


ALL = {"all": {"target_modules": "all-linear"}}
LANGUAGE = {"all": {"target_modules": r".*language_model.*\.(\w+_proj|in_proj_\w+|shared_expert_gate)"}}
ROUTER = {"all": {"target_parameters": ["mlp.gate.weight"]}}
IMAGES = "image_sizes=[[64,96]]"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "kinds", "overrides"),
    [
        ("qwen3_5_moe", LANGUAGE, ["precision=int4", IMAGES]),
        ("qwen3_5_moe", LANGUAGE, ["hw=ai100", "mode=disaggregated", IMAGES]),
        ("qwen3_moe", ROUTER, ["validate.layerwise=true"]),
        ("qwen3_moe", ROUTER, ["hw=ai100", "precision=int4", "validate.layerwise=true"]),
        ("qwen4_exp", {"all": {}}, ["model.vision=false", "full_batch_size=2"]),
        ("gpt2", ALL, ["precision=int8"]),
        ("phi3", ALL, ["hw=ai100", "precision=mxfp6"]),
    ],
)
def test_other_families_and_forms_pass_validation(build, tmp_path, model_type, kinds, overrides):
    tuned = Tuned.write(tmp_path, model_type, kinds)
    assert "the adapter all" in build(*tuned.overrides(), *overrides).validation["covered"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"target_parameters": ["experts.down_proj"]}, "experts.down_proj"),
        ({"target_modules": ["q_proj", "qkv"]}, "visual.blocks.0.attn.qkv.weight"),
    ],
)
def test_changes_to_experts_and_to_a_tower_are_refused(tmp_path, settings, changed):
    tuned = Tuned.write(tmp_path, "qwen3_vl_moe", {"odd": settings})
    assert f"{changed}, but a request can choose only" in refusal(tuned, tuned.folders["odd"])
    assert (refusal(tuned, tuned.folders["odd"], "model.vision=false") is None) == ("visual" in changed)


@pytest.mark.exhaustive
def test_a_base_with_reordered_columns_is_refused(tmp_path):
    base = quantised(checkpoints.resized("llama", tmp_path, num_hidden_layers=1), "gptq-ordered", tmp_path)
    write_adapter(base.twin, tmp_path / "odd")
    tuned = Tuned(base.folder, {}, {})
    assert "has reordered" in refusal(tuned, tmp_path / "odd", "precision=int4", "until=compile")
