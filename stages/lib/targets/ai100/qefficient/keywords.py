"""Lists QEfficient's keywords at its commit ebf55e8, with what stands for each here or why nothing does.

They are those of `compile(...)`, of its `qaic_config`, and the few of `from_pretrained` that shape a program.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stages.errors import InputError

Call = Mapping[str, Any]
"""A call's keywords, with those of `qaic_config` among them. Those that are null or off are left out."""
Overrides = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """Says what some keywords become. `here` is Markdown, for the manual and for the command's notes."""

    keywords: Mapping[str, type]
    """The type of each. A `list` is of whole numbers, of which one may also be given alone."""
    here: str
    overrides: Callable[[Call], Overrides] = lambda call: {}
    """It is called if any of the keywords is given. Where it gives nothing, the user is told `here`."""


@dataclass(frozen=True)
class Gap:
    """Says why we have nothing for some keywords, or for some of their values."""

    keywords: tuple[str, ...]
    reason: str
    applies: Callable[[Call], bool] = lambda call: True


def _renamed(keyword: str, kind: type, key: str) -> Row:
    return Row({keyword: kind}, f"`{key}`", lambda call: {key: call[keyword]})


def _switch(keyword: str, key: str, value: str) -> Row:
    return Row({keyword: bool}, f"`{key}={value}`", lambda call: {key: value})


def only_decodes(call: Call) -> bool:
    return call.get("prefill_seq_len") == 1 and "prefill_only" not in call


def _programs(call: Call) -> Overrides:
    if only_decodes(call):
        return {"mode": "disaggregated"}
    chunk = {"prefill_seq_len": call["prefill_seq_len"]} if "prefill_seq_len" in call else {}
    return chunk | ({"mode": "disaggregated"} if "prefill_only" in call else {})


def _slots(call: Call) -> Overrides:
    """A program that only prefills may be given its slots alone."""
    slots = {name: call[name] for name in ("full_batch_size", "kv_cache_batch_size") if name in call}
    return slots if "full_batch_size" in call else {"full_batch_size": call["kv_cache_batch_size"]}


def _lengths(call: Call) -> Overrides:
    return {"comp_ctx_lengths": call.get("comp_ctx_lengths_decode") or call["comp_ctx_lengths_prefill"]}


def _guesses(call: Call) -> Overrides:
    most = max(call["num_speculative_tokens"])
    return {"speculation.guesses": most} if most else {"speculation.method": "off"}


def _precision(call: Call) -> Overrides:
    if "mxfp6_matmul" in call and "skip_lang" not in call:  # A tower never has it.
        return {"precision": "mxfp6"}
    return {"precision": "bf16" if is_bf16(call) else "fp16"}


def is_bf16(call: Call) -> bool:
    """QEfficient keeps bf16 only on the AI 200."""
    dtype = call.get("torch_dtype") or call.get("dtype", "")
    return bool(dtype.endswith("bfloat16") and call.get("aic_hw_version") == "ai200")


def _attention_block(call: Call) -> Overrides:
    if "enable_blocking" not in call or "kv" not in call.get("blocking_mode", "kv"):
        return {}
    if "ctx_len" not in call or call["num_kv_blocks"] < 1:
        raise InputError("num_kv_blocks must be 1 or more, and needs the ctx_len that it divides.")
    return {"hw.attention_block_size": -(-call["ctx_len"] // call["num_kv_blocks"])}


def _head_block(call: Call) -> Overrides:
    applies = "enable_blocking" in call and "h" in call.get("blocking_mode", "h")
    return {"hw.head_block_size": call["head_block_size"]} if applies else {}


def _image_sizes(call: Call) -> Overrides:
    heights, widths = (call.get(side) or call.get("img_size", []) for side in ("height", "width"))
    if len(heights) != len(widths):
        raise InputError(f"height has {len(heights)} values, and width {len(widths)}. Give as many of each.")
    return {"image_sizes": [list(size) for size in zip(heights, widths, strict=True)]}


def _no_tower(call: Call) -> Overrides:
    """A call for prefill or decode alone leaves the tower to a third call, and one build makes all three."""
    return {} if "prefill_only" in call or only_decodes(call) else {"model.vision": False}


ROWS = (
    _renamed("pretrained_model_name_or_path", str, "model.source"),
    _renamed("gguf_file", str, "model.gguf_file"),
    Row({"aic_hw_version": str}, "`hw=ai100` or `hw=ai200`", lambda call: {"hw": call["aic_hw_version"]}),
    Row(
        {"mxfp6_matmul": bool, "torch_dtype": str, "dtype": str},
        "`precision=mxfp6`, or `precision=bf16` on the AI 200",
        _precision,
    ),
    _renamed("batch_size", int, "batch_size"),
    _renamed("ctx_len", int, "ctx_len"),
    Row(
        {"prefill_seq_len": int, "prefill_only": bool},
        "`prefill_seq_len`. For `prefill_only`, or a length of 1, `mode=disaggregated` builds both programs",
        _programs,
    ),
    Row({"full_batch_size": int, "kv_cache_batch_size": int}, "The same names", _slots),
    Row(
        {"comp_ctx_lengths_decode": list, "comp_ctx_lengths_prefill": list},
        "One list, `comp_ctx_lengths`, from which those of prefill follow",
        _lengths,
    ),
    Row({"ccl_enabled": bool}, "Lengths are chosen past a `ctx_len` of 4096, or by `comp_ctx_lengths`"),
    _renamed("num_cores", int, "hw.num_cores"),
    _renamed("aic_num_cores", int, "hw.num_cores"),
    _renamed("num_devices", int, "hw.num_devices"),
    _renamed("mdp_ts_num_devices", int, "hw.num_devices"),
    _renamed("mdp_num_partitions", int, "hw.partitions"),
    _renamed("mos", int, "hw.mos"),
    _renamed("aic_enable_depth_first", bool, "hw.depth_first"),
    _renamed("use_onnx_subfunctions", bool, "hw.sub_functions"),
    _renamed("mxint8_kv_cache", bool, "hw.mxint8_kv_cache"),
    _renamed("retain_full_kv", bool, "hw.retain_full_kv"),
    _renamed("replicate_kv_heads", bool, "hw.replicate_kv_heads"),
    _renamed("kv_cache_prefix", str, "hw.state_tag"),
    Row(
        {"mdp_load_partition_config": str, "mdp_strategy": str, "mdp_compiler_dump_path": str},
        "The partition file lists every node. Yours names QEfficient's nodes, so for `hw.partition_file` "
        "start from the one that `hw.partitions` writes",
    ),
    Row(
        {"node_precision_info": object},
        "`hw.fp32_nodes=auto`, which finds the nodes again, since ours have other names",
        lambda call: {} if is_bf16(call) else {"hw.fp32_nodes": ["auto"]},
    ),
    Row(
        {"moe_prefill_packed_chunk_size": int},
        "`hw.experts=packed` chooses the size of a piece, and most programs that only prefill take it",
    ),
    Row({"num_speculative_tokens": list}, "`speculation.guesses`, which is the largest of them", _guesses),
    Row(
        {"speculative_model_type": str},
        "`speculation.guesses` makes any model a target. `speculation.model` names its draft",
    ),
    Row(
        {"include_sampler": bool, "include_guided_decoding": bool},
        "`hw.sampler=device`, or `guided`",
        lambda call: {"hw.sampler": "guided" if "include_guided_decoding" in call else "device"},
    ),
    _renamed("max_top_k_ids", int, "hw.max_top_k"),
    Row(
        {"enable_blocking": bool, "blocking_mode": str},
        "Blocks are chosen past a `ctx_len` of 4096, or by `hw.attention_block_size`",
    ),
    Row({"num_kv_blocks": int}, "`hw.attention_block_size`, if blocks of the cache are on", _attention_block),
    Row({"head_block_size": int}, "`hw.head_block_size`, if blocks of heads are on", _head_block),
    Row({"img_size": list, "height": list, "width": list}, "`image_sizes`", _image_sizes),
    _renamed("vision_size", int, "hw.vision_size"),
    Row(
        {"mm_processor_kwargs": object},
        "The checkpoint's processor sets the limits, so give `image_sizes` as the sizes after scaling",
    ),
    Row(
        dict.fromkeys(("num_frames", "max_num_images", "num_patches", "num_crops", "max_num_tiles"), list),
        "Nothing to set, since a prompt may have any number of images, tiles and frames",
    ),
    Row(
        {"skip_vision": bool},
        "`model.vision=false`. Leave that out where another call compiled the tower: one build makes both",
        _no_tower,
    ),
    _switch("skip_lang", "model.use", "encode_images"),
    Row({"compile_dir": str}, "Programs lie in `cache.dir`, and `pack --out` copies one to a folder"),
    Row(
        dict.fromkeys(("layerwise", "offload_pt_weights"), bool) | {"layerwise_window_size": int},
        "Nothing to set, since export never holds the model in memory",
    ),
    Row(
        dict.fromkeys(("continuous_batching", "enable_chunking", "dynamo", "kv_offload"), bool)
        | dict.fromkeys(("convert_to_fp16", "retained_state", "compile_only"), bool),
        "Nothing to set, since the build does this wherever it applies",
    ),
)

LACKING = (
    Gap(
        ("onnx_path", "vision_onnx_path", "lang_onnx_path"),
        "Only our own export is compiled, since each program's graph is lowered again from it and validated "
        "against the checkpoint. The cache reuses exports, and a stage of your own may edit one",
    ),
    Gap(
        ("specializations",),
        "The runtime and validation drive only the shapes that the keys give, so others would ship unchecked",
    ),
    Gap(
        ("enable_qnn", "qnn_config"),
        "QNN is a second compiler for the same card, with files and limits of its own that we could not try",
    ),
    Gap(
        ("return_pdfs",),
        "The card keeps each step's logits in `kept_logits`, from which the host gets any distribution",
    ),
    Gap(
        ("num_q_blocks", "num_batch_blocks"),
        "One graph serves a chunk of one row and a step of one query, so neither axis is cut. For smaller "
        "blocks, lower `prefill_seq_len`, `hw.head_block_size` or `hw.attention_block_size`",
    ),
    Gap(
        ("skip_kv",),
        "It saves work only if the compiler skips the unused side of a `Where`, which we could not try. "
        "With `comp_ctx_lengths`, a step has no such blocks to skip",
    ),
    Gap(
        ("mla_absorption",),
        "The cache of latent attention holds whole keys and values, and is not compressed",
    ),
    Gap(
        ("speculative_model_type",),
        "`turbo` needs heads that transformers has no model for, so they could not be validated. "
        "`speculation.method=mtp` runs a checkpoint's own",
        lambda call: call["speculative_model_type"] != "target",
    ),
    Gap(
        ("kv_offload",),
        "With false, one program holds both halves. Ours are always two, so that the tower keeps 16 bits",
        lambda call: not call["kv_offload"],
    ),
    Gap(
        ("mxfp6_matmul",),
        "Beside bf16, MXFP6 weights are still computed with in fp16, which is all that the SDK documents",
        lambda call: is_bf16(call) and "skip_lang" not in call,
    ),
)
