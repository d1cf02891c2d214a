import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints import files
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.lib.models.miniatures.shrink import miniature_config
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS
from stages.load.options import LoadOptions
from stages.load.stage import describe
from stages.progress import Progress
from tests.support.checkpoints import Memo, edit_config, read_config, write_config
from tests.support.layouts import interval_for_layer_types, older_rope_keys
from tests.support.real_sizes import REAL_SIZES

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.fixture
def load_config(load, tmp_path):
    (tmp_path / "c").mkdir()
    return lambda fields, **options: load(write_config(tmp_path / "c", fields), **options)


def facts_of(folder):
    return describe(open_checkpoint(str(folder), None, Memo(), Progress()), LoadOptions())


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn", **YARN}},
        {"rope_theta": 500000, "rope_scaling": {"type": "yarn", **YARN, "factor": 4}},
        {"rope_theta": 5e5, "rope_parameters": {"rope_type": "yarn", **YARN}, "rope_scaling": None},
    ],
)
def test_every_spelling_of_rope_gives_one_config(spelling, load_config):
    expected = {"rope_type": "yarn", "rope_theta": 5e5, **YARN}
    canonical = load_config(LLAMA | {"rope_parameters": expected}).config
    assert canonical["rope_parameters"] == expected
    assert load_config(LLAMA | spelling).config == canonical


@pytest.mark.parametrize("respell", [older_rope_keys, interval_for_layer_types])
def test_older_spellings_of_qwen3_5_give_one_config(respell, miniature, load):
    folder = miniature("qwen3_5_moe")
    expected = load(folder).config
    respell(folder)
    assert load(folder).config == expected


def test_a_default_theta_is_never_silent(load_config):
    assert "no rope_theta, so transformers' default is used: 10000" in load_config(LLAMA).notes
    assert "default is used" in load_config(LLAMA | {"note": "theta was left out"}).notes
    assert load_config(LLAMA | {"rope_theta": 1e4}).notes == ""


def test_rope_scaling_may_not_silently_replace_rope_parameters(load_config):
    both = {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "yarn", **YARN}}
    with pytest.raises(InputError, match="would drop rope_theta"):
        load_config(LLAMA | both)


def test_what_a_fine_tune_changes_leaves_the_config_alone(load_config):
    resaved = {
        "_name_or_path": "/runs/7",
        "transformers_version": "4.40.0",
        "torch_dtype": "float16",
        "use_cache": False,
        "pad_token_id": 3,
        "eos_token_id": [5, 7],
        "attention_dropout": 0.1,
        "unsloth_version": "2025.1",
        "_attn_implementation": "someone/kernel",
    }
    assert load_config(LLAMA | resaved).config == load_config(LLAMA).config
    assert load_config(LLAMA | {"rms_norm_eps": 1e-3}).config != load_config(LLAMA).config


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, UnsupportedError, "remote code"),
        ({"model_type": "lama"}, UnsupportedError, "Did you mean 'llama'"),
        ({"model_type": "t5"}, UnsupportedError, "encoder-decoder"),
        ({"model_type": "bert"}, UnsupportedError, "is an encoder"),
        ({"model_type": "vit"}, UnsupportedError, "not a decoder-only language model"),
        ({"hidden_size": 8}, InputError, "has no model_type"),
        (LLAMA | {"hidden_size": "64"}, InputError, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, InputError, "over the limit of 2048"),
        (LLAMA | {"num_hidden_layers": 0}, InputError, "num_hidden_layers=0"),
        (LLAMA | {"head_dim": 2**40}, InputError, "head_dim=1099511627776, over the limit"),
        (LLAMA | {"rope_scaling": {"rope_type": "mine"}}, UnsupportedError, "rope_type='mine'"),
        (LLAMA | {"hidden_act": "Silu"}, UnsupportedError, "hidden_act='Silu'"),
        (LLAMA | {"rope_theta": float("nan")}, InputError, "rope_theta=nan"),
        (LLAMA | {"rope_parameters": {"rope_theta": "1e4"}}, InputError, "rope_theta='1e4'"),
    ],
)
def test_refusals_name_the_cause(fields, error, message, load_config):
    with pytest.raises(error, match=message):
        load_config(fields)


@pytest.mark.parametrize("name", ["../../x", "/tmp/x", "A/B", "", "a" * 300, 7])
def test_an_architecture_cannot_name_another_folder(name, load_config):
    assert load_config(LLAMA | {"architectures": [name]}).facts.architecture == "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("rope", "limit", "reason"),
    [
        (None, 4096, "in its config"),
        ({"rope_type": "yarn", **YARN}, 8192, "YaRN"),
        ({"rope_type": "dynamic", "factor": 2.0}, 4096, "dynamic RoPE"),
        (
            {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, **YARN},
            4096,
            "in its config",
        ),
    ],
)
def test_the_context_ends_where_rope_would_change(rope, limit, reason, load_config):
    facts = load_config(LLAMA | {"max_position_embeddings": 4096, "rope_scaling": rope}).facts
    assert facts.max_context == limit
    assert reason in facts.context_limit_reason


def test_a_cut_model_is_labelled_and_keeps_its_first_layers(miniature, load):
    folder = miniature("qwen3_vl_moe")
    cut = load(folder, layers=2)
    assert (cut.facts.layers, cut.facts.vision.deepstack_layers) == (2, 2)
    assert "Cut to the first 2 of 4 layers" in cut.notes
    assert "Left over" not in cut.notes
    assert {name.split(".")[1] for name in cut.parameters() if name.startswith("layers.")} == {"0", "1"}
    with pytest.raises(InputError, match="Give 1 to 4"):
        load(folder, layers=5)


def test_vision_needs_a_tower_its_weights_and_an_image_processor(miniature, load):
    folder = miniature("qwen3_5")
    assert load(folder).facts.vision.image_token_id == read_config(folder)["image_token_id"]
    assert load(folder, vision=False).facts.vision is None
    (folder / "preprocessor_config.json").unlink()
    assert "text only, because the checkpoint has no preprocessor_config.json" in load(folder).notes
    with pytest.raises(UnsupportedError, match=r"no preprocessor_config\.json"):
        load(folder, vision=True)
    with pytest.raises(UnsupportedError, match="no vision tower"):
        load(miniature("llama"), vision=True)


def test_stop_tokens_come_from_every_source(miniature, load):
    folder = edit_config(miniature("llama"), eos_token_id=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert load(folder).facts.stop_token_ids == (3, 4, 5, SPECIAL_IDS["im_end"])


def test_the_sizes_of_a_published_model_are_known_from_its_config(tmp_path):
    facts = facts_of(write_config(tmp_path, REAL_SIZES["Qwen3.5-35B-A3B"]))
    assert (facts.architecture, facts.family) == ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5Moe")
    assert (facts.layers, facts.experts, round(facts.sizes.parameters / 1e9)) == (40, 256, 35)
    assert facts.sizes.kv_per_token == 10 * 2 * 2 * 256
    assert facts.sizes.recurrent_state == 30 * (8192 * 4 + 32 * 128 * 128)


VALUES = st.sampled_from(
    [None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "x", [], [1], [[]], {}, {"a": 1}]
)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe"])
def test_any_value_in_any_field_loads_or_gets_a_message(model_type, tmp_path):
    original = miniature_config(model_type)
    (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 16}')
    nested = [
        (name, key) for name, section in original.items() if isinstance(section, dict) for key in section
    ]

    @settings(max_examples=60)
    @given(st.sampled_from([(None, key) for key in original] + nested), VALUES)
    def check(place, value):
        fields = copy.deepcopy(original)
        fields.get(place[0], fields)[place[1]] = value
        try:
            assert facts_of(write_config(tmp_path, fields)).layers > 0
        except InputError as error:
            assert "\n" not in str(error)

    check()


def test_an_n_gram_hash_that_the_config_does_not_give_is_refused(miniature, load):
    folder = miniature("qwen4_moe_text")
    assert load(folder, layers=2).facts.layers == 2
    with pytest.raises(InputError, match="layer_multipliers is not the one that the config implies"):
        load(edit_config(folder, seed=1))


def test_a_miniature_or_a_cut_model_is_known_to_be_untrained(load, miniature):
    folder = miniature("llama")
    assert load(folder).facts.untrained == "it is a miniature with random weights"
    (folder / files.MINIATURE).unlink()
    layers = read_config(folder)["num_hidden_layers"]
    assert load(folder, layers=layers).facts.untrained is None
    assert load(folder, layers=1).facts.untrained == f"it is cut to its first 1 of {layers} layers"


def test_a_cut_leaves_lists_that_only_happen_to_be_as_long_as_the_model(load, miniature):
    folder = edit_config(miniature("falcon_h1"), mlp_multipliers=[0.5, 2.0])
    assert read_config(folder)["num_hidden_layers"] == 2
    config = load(folder, layers=1).config
    assert (config["mlp_multipliers"], len(config["time_step_limit"])) == ([0.5, 2.0], 2)
