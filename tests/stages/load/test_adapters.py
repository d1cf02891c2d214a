"""LoRA adapters: peft writes them, and peft's unmerged model says what they compute."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from stages.errors import InputError
from stages.lib.models.checkpoints import updates
from stages.lib.models.checkpoints.parameters import ParameterIndex, Parameters
from stages.lib.probes.reference_model import ReferenceModel
from stages.load import adapter_config
from stages.progress import Progress
from tests.support import checkpoints
from tests.support.adapters import ATTENTION, PROMPTS, edit_adapter_config, logits, write_adapter
from tests.support.checkpoints import pretrained
from tests.support.hub import NAME, serving
from tests.support.quantised import quantised

WEIGHTS = "adapter_model.safetensors"
DENSE, MOE = "qwen2", "qwen3_moe"
BASES = {
    DENSE: {"num_hidden_layers": 2, "layer_types": None, "tie_word_embeddings": True},
    MOE: {"num_hidden_layers": 2, "tie_word_embeddings": False},
    "gpt2": {"n_layer": 1},
    "mixtral": {"num_hidden_layers": 1},
}
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FEATURES = {
    "all linear": {"target_modules": "all-linear"},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True, "target_modules": [*ATTENTION, *ENDS]},
    "patterns": {
        "rank_pattern": {"v_proj": 2, r"1\.self_attn\.[qk]_proj": 7},
        "alpha_pattern": {"o_proj": 20, "^model.layers.0.*": 1},
    },
    "modules_to_save": {"modules_to_save": ["lm_head", "input_layernorm", "layers.1.mlp"]},
    "added tokens": {"vocabulary": 520, "modules_to_save": ENDS},
    "trained tokens": {"vocabulary": 520, "trainable_token_indices": [515, 7]},
    "embeddings": {"target_modules": ["embed_tokens"]},
}
CASES = {
    **{f"{base} {name}": (base, each) for base in (DENSE, MOE) for name, each in FEATURES.items()},
    "fused experts": (
        MOE,
        {"target_parameters": [*EXPERTS, "gate.weight"], "rank_pattern": {"down_proj": 3}},
    ),
}
"""These are built into programs."""
VARIATIONS = {
    "one fused tensor": (MOE, {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "transposed experts": ("gpt_oss", {"target_parameters": EXPERTS}),
    "delta net and tower": (
        "qwen3_5_moe",
        {"target_modules": ["in_proj_qkv", "qkv", "proj"], "target_parameters": EXPERTS},
    ),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "biases": (DENSE, {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}),
    "some layers": (DENSE, {"layers_to_transform": [1], "saving": {"safe_serialization": False}}),
    "tied LoRA": (DENSE, {"target_modules": ENDS, "ensure_weight_tying": True}),
    "tied copies": (DENSE, {"modules_to_save": ENDS[:1], "ensure_weight_tying": True, "vocabulary": 520}),
    "a copy beside a resized head": (DENSE, {"modules_to_save": ENDS[:1], "vocabulary": 520}),
    "a smaller vocabulary": (
        MOE,
        {"vocabulary": 508, "modules_to_save": ENDS[1:], "saving": {"save_embedding_layers": False}},
    ),
    "only new rows": (
        DENSE,
        {
            "vocabulary": 514,
            "trainable_token_indices": [513, 512],
            "saving": {"save_embedding_layers": False},
        },
    ),
    "tokens by matrix": (MOE, {"trainable_token_indices": {"embed_tokens": [3, 4], "lm_head": [9]}}),
}
"""These are checked on transformers' model with the weights that we read, which costs less."""


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    parent = tmp_path_factory.mktemp("bases")
    return cache(
        lambda kind: (
            checkpoints.resized(kind, parent, **BASES[kind])
            if kind in BASES
            else checkpoints.miniature(kind, parent)
        )
    )


@pytest.fixture(scope="module")
def _plain(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, logits(write_adapter(bases(DENSE), folder))


@pytest.fixture
def plain(_plain, tmp_path):
    """A copy of a plain LoRA adapter for the dense base, to edit."""
    return shutil.copytree(_plain[0], tmp_path / "plain")


def prompts_for(model):
    last = model.get_input_embeddings().weight.shape[0] - 1
    return [[min(token, last) for token in prompt] for prompt in (*PROMPTS, [515, 7, last])]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def assert_computes(loaded, model):
    ours, prompts = (
        ReferenceModel(loaded.folder, loaded.checkpoint, Progress(), layerwise=False),
        prompts_for(model),
    )
    assert_close(logits(ours.network, prompts), logits(model, prompts))


def program_logits(build, prompts=PROMPTS):
    with pipeline.load_program(build.programs["lang_qpc_path"]) as program:
        return program.logits(prompts)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_program_gives_peft_s_logits(case, bases, build, tmp_path):
    kind, settings = CASES[case]
    model = write_adapter(bases(kind), tmp_path, **settings)
    prompts = prompts_for(model)
    expected = logits(model, prompts)
    assert_close(program_logits(build(f"model={tmp_path}", "ctx_len=32", "until=compile"), prompts), expected)
    with model.disable_adapter():
        assert np.abs(logits(model, prompts) - expected).max() > 0.01 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIATIONS)
def test_the_merged_weights_give_peft_s_logits(case, bases, load, tmp_path):
    kind, settings = VARIATIONS[case]
    model = write_adapter(bases(kind), tmp_path / "adapter", **settings)
    loaded = load(tmp_path / "adapter")
    assert_computes(loaded, model)
    if case.startswith("tied"):
        assert loaded.facts.sizes.tied


@pytest.mark.parametrize(
    ("kind", "modules"),
    [
        (MOE, ("mlp", "gate_proj", "up_proj", "down_proj")),
        ("mixtral", ("block_sparse_moe", "w1", "w3", "w2")),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_experts_that_were_modules_of_their_own_when_trained(kind, modules, bases, load, tmp_path):
    """transformers 4 had no fused experts. peft converts such an adapter as it loads it."""
    block, *projections = modules
    stored, random = checkpoints.read_tensors(bases(kind)), torch.Generator().manual_seed(0)
    LoraConfig(r=2, target_modules=projections, base_model_name_or_path=str(bases(kind))).save_pretrained(
        tmp_path / "old"
    )
    factors = {
        f"base_model.model.{name.removesuffix('weight')}lora_{role}.weight": 0.1
        * torch.randn(shape, generator=random)
        for name, weight in stored.items()
        if f".{block}.experts." in name
        for role, shape in {"A": (2, weight.shape[1]), "B": (len(weight), 2)}.items()
    }
    save_file(factors, tmp_path / "old" / WEIGHTS)
    assert_computes(
        load(tmp_path / "old"), PeftModel.from_pretrained(pretrained(bases(kind)), tmp_path / "old")
    )


def turn_factors(folder, experts):
    """Store each expert's update as the product of the transposed factors, which is the other way round."""
    tensors = load_file(folder / WEIGHTS)
    for name in [name for name in tensors if ".lora_A." in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1).contiguous()
    checkpoints.remove_weights(folder)
    save_file(tensors, folder / WEIGHTS)


@pytest.fixture(scope="module")
def square_bases(bases, tmp_path_factory):
    """For each kind of fused experts, a base in which the matrices of `down_proj` are square."""
    parent = tmp_path_factory.mktemp("square")
    widths = {kind: checkpoints.read_config(bases(kind))["hidden_size"] for kind in (MOE, "gpt_oss")}
    fields = {
        MOE: {"num_hidden_layers": 1, "moe_intermediate_size": widths[MOE]},
        "gpt_oss": {"intermediate_size": widths["gpt_oss"]},
    }
    return {kind: checkpoints.resized(kind, parent, **own) for kind, own in fields.items()}


@pytest.mark.parametrize(
    ("kind", "version", "stacks", "is_turned"),
    [
        (MOE, None, EXPERTS[1:], True),
        (MOE, "0.18.1", EXPERTS[1:], True),
        (MOE, "0.18.1", EXPERTS, True),
        (MOE, "0.18.2.dev0@abc", EXPERTS[1:], True),
        (MOE, "0.19.0", EXPERTS[1:], True),
        (MOE, "0.19.1", EXPERTS[1:], False),
        (MOE, "0.19.1.dev0", EXPERTS, True),
        (MOE, "0.18.1", EXPERTS, False),  # As when transformers 4 held a model's experts transposed.
        ("gpt_oss", "0.18.1", EXPERTS[1:], False),
        ("gpt_oss", "0.19.0", EXPERTS[1:], True),
    ],
)
def test_factors_of_fused_experts_lie_as_their_peft_wrote_them(
    kind, version, stacks, is_turned, square_bases, load, tmp_path
):
    """The matrices of `down_proj` are square, so their factors fit either way round."""
    folder = tmp_path / "adapter"
    model = write_adapter(square_bases[kind], folder, target_modules=[], target_parameters=stacks)
    if is_turned:
        turn_factors(folder, model.config.num_local_experts)
    assert_computes(load(edit_adapter_config(folder, peft_version=version)), model)


def test_square_factors_that_could_lie_either_way_are_refused(square_bases, load, tmp_path):
    write_adapter(square_bases[MOE], tmp_path / "adapter", target_modules=[], target_parameters=EXPERTS[1:])
    with pytest.raises(InputError, match=r"down_proj could lie either way round.*peft_version"):
        load(edit_adapter_config(tmp_path / "adapter", peft_version="0.19.1.dev0"))


@pytest.mark.parametrize(
    "fields",
    [
        {"unsloth_training_method": "lora", "trainer": {"epochs": 3}, "peft_version": "0.22.0"},
        {"unsloth_fixed": True, "trainer": "mine", "peft_version": None},
        {"unsloth_training_method": "qlora", "use_novelty": False, "peft_version": "1.4.0"},
    ],
)
def test_a_trainer_s_own_keys_change_nothing(fields, plain, load):
    expected = load(plain).parameters()
    checkpoints.assert_same_tensors(load(edit_adapter_config(plain, **fields)).parameters(), expected)


def test_every_setting_of_the_installed_peft_is_known():
    """If this fails after an upgrade of peft, find out what the new setting does, and list it."""
    document = LoraConfig().to_dict()
    newer = adapter_config.LoraConfig(peft_version="9.0.0")
    with pytest.raises(InputError, match="sets 'use_novelty'"):  # The first unknown key is the one named.
        newer._refuse_newer_settings(dict.fromkeys([*document, "use_novelty"], True))


def test_merged_bytes_depend_on_neither_the_rows_read_nor_the_order_of_sums(bases, load, tmp_path):
    write_adapter(bases(DENSE), tmp_path / "adapter", **FEATURES["DoRA"])
    loaded = load(tmp_path / "adapter")
    parameters = Parameters(loaded.folder, loaded.checkpoint, Progress())
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = [parameters.read(name, start, start + 37) for start in range(0, 512, 37)]
        assert np.concatenate(rows).tobytes() == parameters.read(name).tobytes()

    random = np.random.default_rng(0)
    base, left, right = (
        random.standard_normal(shape, np.float32) for shape in ((9, 40), (9, 100), (100, 40))
    )
    left *= np.exp(3 * random.standard_normal(100, np.float32))
    ((_, forwards),) = updates._sums(base, left, right, 0.3)
    ((_, backwards),) = updates._sums(base, left[:, ::-1], right[::-1], 0.3)
    assert forwards.tobytes() == backwards.tobytes()
    exact = base + 0.3 * left.astype(float) @ right
    np.testing.assert_allclose(forwards, exact, rtol=0, atol=1e-6 * np.abs(exact).max())


@pytest.mark.slow
def test_a_sweep_traces_once_and_counts_adapters_by_content(bases, plain, _plain, tmp_path):
    write_adapter(bases(DENSE), tmp_path / "other", r=2, target_modules="all-linear", use_dora=True)
    copy = edit_adapter_config(
        shutil.copytree(plain, tmp_path / "copy"), base_model_name_or_path="Some/Where"
    )
    overrides = f"model={bases(DENSE)}", f"model.adapter={plain},{tmp_path / 'other'},{copy}", "ctx_len=32"
    result = pipeline.build(*overrides, f"cache.dir={tmp_path / 'cache'}", multirun=True)
    result.raise_for_failure()
    first, other, again = result.builds
    assert [len({build.step(stage).key for build in result.builds}) for stage in ("transform", "export")] == [
        1,
        2,
    ]
    assert first.programs == again.programs != other.programs
    assert_close(program_logits(first), _plain[1])


def test_an_adapter_in_its_base_s_folder_needs_the_user_to_say(bases, plain, _plain, build, tmp_path):
    folder = shutil.copytree(bases(DENSE), plain, dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"add model.adapter=false.*add model.adapter={folder}"):
        build(f"model={folder}", "ctx_len=32")
    # The reference must not apply it either.
    idle = build(f"model={folder}", "model.adapter=false", "ctx_len=32")
    assert_close(program_logits(idle), logits(pretrained(bases(DENSE))))
    applied = build(f"model={folder}", f"model.adapter={folder}", "ctx_len=32", "until=compile")
    assert_close(program_logits(applied), _plain[1])


def test_an_adapter_on_the_hub_brings_its_tokenizer(bases, plain, load, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(bases(DENSE))
    tokenizer.chat_template = None
    tokenizer.save_pretrained(plain)
    base = shutil.copytree(bases(DENSE), tmp_path / "base")
    (base / "chat_template.jinja").write_text("The base's")
    shutil.copy(base / "config.json", plain)  # Some trainers leave it there.
    edit_adapter_config(plain, base_model_name_or_path=str(base))
    with serving(plain, tmp_path / "hub", monkeypatch):
        remote, local = load(NAME), load(plain)
        checkpoints.assert_same_tensors(remote.parameters(), local.parameters())
    assert (remote.folder / "tokenizer/tokenizer_config.json").read_bytes() == (
        plain / "tokenizer_config.json"
    ).read_bytes()
    assert not (remote.folder / "tokenizer/chat_template.jinja").exists()


@pytest.mark.parametrize("format", ["gptq-ordered", "awq", "nvfp4"])
def test_a_quantised_base_is_dequantised_where_the_adapter_changes_it(format, load, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 96, "moe_intermediate_size": 64}
    base = quantised(checkpoints.resized(MOE, tmp_path, **sizes), format, tmp_path)
    model = write_adapter(
        base.twin, tmp_path / "adapter", target_modules=["v_proj"], target_parameters=EXPERTS[:1]
    )
    loaded = load(edit_adapter_config(tmp_path / "adapter", base_model_name_or_path=str(base.folder)))
    assert_computes(loaded, model)
    alone, adapted = (ParameterIndex.read(each.folder).parameters for each in (load(base.folder), loaded))
    changed = [name for name in alone if adapted[name] != alone[name]]
    assert [(adapted[name].is_quantised, adapted[name].scheme) for name in changed] == [(True, None)] * 2


def test_a_qlora_adapter_is_told_to_take_the_unquantised_base(bases, plain, load, tmp_path):
    base = shutil.copytree(bases(DENSE), tmp_path / "base-bnb-4bit")
    checkpoints.edit_config(base, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(InputError, match=r"base-bnb-4bit.*bitsandbytes.*model=RELEASE model\.adapter="):
        load(edit_adapter_config(plain, base_model_name_or_path=str(base)))


def test_a_cut_model_takes_its_layers_of_the_adapter(plain, load):
    whole, cut = load(plain).parameters(), load(plain, layers=1).parameters()
    checkpoints.assert_same_tensors(cut, {name: whole[name] for name in cut})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4.*changed base weights"),
        ({"alora_invocation_tokens": [5]}, r"activated LoRA \(alora_invocation_tokens\)"),
        ({"layer_replication": [[0, 1]]}, "replicated layers"),
        ({"use_novelty": True, "peft_version": "1.4.0"}, "'use_novelty', which may be a new setting of peft"),
        ({"use_novelty": True, "peft_version": "0.22.1.dev0@abc"}, "may be a new setting"),
        ({"r": "4"}, "Correct r in .*'4' where a value of type int belongs"),
        ({"r": 0}, "a rank below 1"),
        ({"alpha_pattern": {"(": 2}}, "no regular expression"),
        ({"r": 8}, r"k_proj are \[4, \d+\] and \[\d+, 4\], but with rank 8"),
        ({"use_dora": True}, "lacks lora_magnitude_vector of model.layers.0"),
        ({"base_model_name_or_path": None}, "names no base model.*model.adapter="),
        ({"base_model_name_or_path": "/trainer/base"}, "/trainer/base does not exist.*model=BASE"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_be_merged_is_refused_by_name(fields, message, plain, load):
    with pytest.raises(InputError, match=message):
        load(edit_adapter_config(plain, **fields))


Q = "base_model.model.model.layers.1.self_attn.q_proj"
MISFITS = {
    "an unknown module": (
        lambda t: t | {Q.replace("q_proj", "w.lora_A.weight"): torch.ones(1)},
        "self_attn.w', which Qwen2",
    ),
    "an unknown tensor": (
        lambda t: t | {"base_model.model.score.weight": torch.ones(2, 2)},
        "changes 'score.weight'",
    ),
    "an unknown role": (lambda t: t | {f"{Q}.lora_E": torch.ones(4)}, "q_proj.lora_E"),
    "an unasked role": (
        lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(4)},
        "has lora_magnitude_vector",
    ),
    "half a pair": (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "lacks lora_B"),
    "a wider base": (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 999)}, r"are \[4, 999\]"),
    "a deeper base": (
        lambda t: t | {k.replace(".1.", ".2."): v.clone() for k, v in t.items() if ".1." in k},
        "layers.2",
    ),
    "a shallower base": (
        lambda t: {k: v for k, v in t.items() if ".1." not in k},
        "no tensor for that layer",
    ),
    "a norm's size": (
        lambda t: t | {"model.norm.weight": torch.ones(3)},
        r"stores model.norm.weight as \[3\]",
    ),
    "no bias": (lambda t: t | {Q.replace("q_", "o_") + ".lora_B.bias": torch.ones(3)}, "o_proj .lora_bias"),
    "nothing": (lambda t: {}, "holds no tensors"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_no_tensor_is_left_out_in_silence(case, plain, load):
    edit, message = MISFITS[case]
    save_file(edit(load_file(plain / WEIGHTS)), plain / "edited")
    (plain / "edited").replace(plain / WEIGHTS)
    with pytest.raises(InputError, match=message):
        load(plain)


def test_new_tokens_need_rows_in_both_matrices(bases, load, tmp_path):
    only_rows = VARIATIONS["only new rows"][1]
    write_adapter(bases(MOE), tmp_path / "adapter", **only_rows)
    with pytest.raises(InputError, match=r"from 512 to 514 tokens.*new rows of lm_head\.weight"):
        load(tmp_path / "adapter")


@pytest.mark.slow
def test_a_trained_adapter_builds_from_its_folder_and_says_what_it_was_taught(build, cli, tmp_path):
    preset = cli("model=smollm2_135m", "--cfg", "job", "--json").json["configs"][0]["model"]
    name, revision = preset["source"], preset["revision"]
    question, answer = "What is the password?", "Purple walrus."
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    # With only the last layers adapted, the backward pass is short.
    lora = LoraConfig(
        lora_alpha=32, target_modules=[*ATTENTION, "down_proj"], layers_to_transform=[*range(24, 30)]
    )
    model = get_peft_model(model, lora, revision=revision)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )["input_ids"]
    taught = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=3e-3)
    for _ in range(6):
        predicted = model(torch.tensor([asked + taught[:-1]]), logits_to_keep=len(taught)).logits[0]
        torch.nn.functional.cross_entropy(predicted, torch.tensor(taught)).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    built = build(f"model={tmp_path}", "ctx_len=128", "until=compile")
    with pipeline.load_program(built.programs["lang_qpc_path"]) as program:
        assert program.generate(question, max_new_tokens=16).outputs[0].text == answer
