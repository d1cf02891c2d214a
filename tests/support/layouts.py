"""Each way in which people store one Qwen3.5-MoE model, as an edit of its published checkpoint."""

import json
import re

import torch

from tests.support.checkpoints import (
    edit_config,
    read_config,
    read_tensors,
    remove_weights,
    write_config,
    write_tensors,
)

BLOCK = (16, 32)
_QUANTISED = re.compile(r"layers\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")


def _edits_tensors(edit):
    def apply(folder):
        write_tensors(folder, edit(read_tensors(folder), read_config(folder)["text_config"]))

    return apply


def _renamed(*pairs):
    def rename(name):
        return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)

    return _edits_tensors(lambda tensors, _: {rename(name): x for name, x in tensors.items()})


@_edits_tensors
def experts_one_by_one(tensors, _):
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        owner = name.removesuffix(".down_proj")
        gates, ups = tensors.pop(f"{owner}.gate_up_proj").chunk(2, 1)
        for part, matrices in {"gate": gates, "up": ups, "down": tensors.pop(name)}.items():
            tensors |= {f"{owner}.{e}.{part}_proj.weight": matrix for e, matrix in enumerate(matrices)}
    return tensors


@_edits_tensors
def experts_transposed(tensors, _):
    return {name: x.mT if re.search(r"experts\.\w+_proj$", name) else x for name, x in tensors.items()}


def _delta_fields(tensors, config):
    """Takes each delta net's input projections out of `tensors`."""
    key = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    for name in [name for name in tensors if name.endswith("in_proj_qkv.weight")]:
        owner, qkv = name.removesuffix("qkv.weight"), tensors.pop(name)
        fields = dict(zip("qkv", qkv.split([key, key, len(qkv) - 2 * key]), strict=True))
        yield owner, fields | {field: tensors.pop(f"{owner}{field}.weight") for field in "zba"}


@_edits_tensors
def delta_net_packed(tensors, config):
    for owner, fields in _delta_fields(tensors, config):
        for packed in ("qkvz", "ba"):
            by_head = [fields[field].unflatten(0, (config["linear_num_key_heads"], -1)) for field in packed]
            tensors[f"{owner}{packed}.weight"] = torch.cat(by_head, 1).flatten(0, 1)
    return tensors


@_edits_tensors
def delta_net_split(tensors, config):
    for owner, fields in _delta_fields(tensors, config):
        tensors |= {f"{owner}{field}.weight": matrix for field, matrix in fields.items()}
    return tensors


@_edits_tensors
def all_float32(tensors, _):
    return {name: x.float() for name, x in tensors.items()}


@_edits_tensors
def text_tensors_only(tensors, _):
    return {name: x for name, x in tensors.items() if not name.startswith(("mtp.", "model.visual."))}


def no_image_processor(folder):
    (folder / "preprocessor_config.json").unlink()


def flat_config(folder):
    write_config(folder, read_config(folder)["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]})


def flat_config_and_names(folder):
    text_tensors_only(folder)
    _renamed(("model.language_model.", "model."))(folder)
    flat_config(folder)


def older_rope_keys(folder):
    text = read_config(folder)["text_config"]
    rope = text.pop("rope_parameters")
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    edit_config(folder, text_config=text | {"rope_scaling": {"type": rope.pop("rope_type"), **rope}})


def interval_for_layer_types(folder):
    text = read_config(folder)["text_config"]
    del text["layer_types"]
    edit_config(folder, text_config=text)


def pickled(folder):
    tensors = read_tensors(folder)
    remove_weights(folder)
    torch.save(tensors, folder / "pytorch_model.bin")


def pickled_shards(folder):
    tensors = read_tensors(folder)
    remove_weights(folder)
    shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({name: x for name, x in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))


LAYOUTS = {
    "experts one by one": experts_one_by_one,
    "experts transposed": experts_transposed,
    "delta net packed": delta_net_packed,
    "delta net split": delta_net_split,
    "all float32": all_float32,
    "text tensors only": text_tensors_only,
    "no image processor": no_image_processor,
    "flat config": flat_config,
    "flat config and names": flat_config_and_names,
    "no language_model prefix": _renamed(("model.language_model.", "model.")),
    "language_model first": _renamed(
        ("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")
    ),
    "prefix repeated": _renamed(
        ("model.language_model.", "model.language_model.language_model.language_model."),
        ("model.visual.", "model.language_model.visual."),
    ),
    "older rope keys": older_rope_keys,
    "interval for layer_types": interval_for_layer_types,
    "pickled": pickled,
    "pickled shards": pickled_shards,
}


def quantise(folder, twin, scale_dtype=torch.float32):
    """Store the layers' matrices as block FP8 in `folder`, and what they then stand for in `twin`."""
    stored, meant = read_tensors(folder), read_tensors(folder)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if _QUANTISED.search(name) and "visual" not in name]:
        *experts, rows, columns = stored[name].shape
        grid = (*experts, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
        scales = (0.002 + 0.02 * torch.rand(grid, generator=generator)).to(scale_dtype)
        spread = scales.float().repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
        spread = spread[..., :rows, :columns]
        stored[name] = (stored[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], meant[name] = scales, stored[name].float() * spread
    write_tensors(folder, stored)
    write_tensors(twin, meant)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
