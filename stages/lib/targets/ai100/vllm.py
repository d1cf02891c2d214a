"""Lists the vLLM settings that agree with a program. vllm-qaic takes a prebuilt QPC's shapes on trust."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.ir.builder import attributes
from stages.lib.ir.interface import LOOKAHEAD, LORA_IDS, SEQUENCE_LENGTHS
from stages.lib.ir.program_spec import ProgramSpec, Shapes
from stages.lib.ir.relowering import KERNELS_FILE
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.compiler.inputs import ADAPTER_IDS, QPC
from stages.lib.targets.ai100.options import Hardware
from stages.records import Record

STATE_TAG = "vllmKvCache"
"""Disaggregated vLLM finds the states that it must move by this word in their names."""


@dataclass(frozen=True)
class VllmSettings(Record):
    """What to tell vLLM about the `qpc` folder beside this file."""

    FILE = "vllm.json"

    engine_args: dict[str, Any]
    """Keywords of `vllm.LLM`. Each is also an option of `vllm serve`."""
    obstacles: tuple[str, ...]
    """Each reason why vLLM cannot serve the program, with its remedy."""


def write_vllm_settings(out: Path, export: Path, spec: ProgramSpec, hardware: Hardware) -> None:
    """Write the settings of the engine for a language program or a tower. No other part has one."""
    overrides: dict[str, Any] = {}
    if spec.image_sizes:
        overrides["height"], overrides["width"] = zip(*spec.image_sizes, strict=True)
    config = {"device_group": list(range(hardware.num_devices)), "override_qaic_config": overrides}
    arguments: dict[str, Any] = {"additional_config": config}
    if spec.part.graph.is_tower:
        VllmSettings(arguments | {"runner": "pooling", "async_scheduling": False}, ()).write(out)
    if (shapes := spec.shapes) is None or spec.part.is_draft_head:
        return
    arguments |= {"max_num_seqs": shapes.rows, "max_model_len": shapes.ctx_len}
    overrides["prefill_seq_len"] = shapes.prefill_seq_len
    if hardware.partitions > 1:
        overrides["stages"] = hardware.partitions
    if spec.precision is Precision.MXFP6:
        arguments["quantization"] = "mxfp6"
    if hardware.mxint8_kv_cache:
        arguments["kv_cache_dtype"] = "mxint8"
    if LORA_IDS in spec.interface.names:
        arguments["enable_lora"] = True
    if spec.interface.vision is not None:
        # vLLM sends image_idx 0 with every chunk of a step, so a second chunk would get the first's features.
        arguments["long_prefill_token_threshold"] = shapes.prefill_seq_len
        arguments["enable_mm_embeds"] = True  # The features come from the tower's engine.
    if spec.specializations[0].get("vision_size", shapes.prefill_seq_len) < shapes.prefill_seq_len:
        # Two images could meet in a chunk, and vLLM would cut off the features that do not fit.
        arguments["limit_mm_per_prompt"] = {"image": 1}
    if guesses := spec.context.guesses:
        arguments["speculative_config"] = {"method": "ngram", "num_speculative_tokens": guesses}
    VllmSettings(arguments, tuple(_obstacles(export, spec, shapes, hardware))).write(out)


def write_adapter_ids(out: Path, names: Sequence[str], *, is_compiled: bool) -> None:
    """vLLM looks for the ids beside the binary. compile.sh copies them to the one that it makes."""
    ids = json.dumps({name: number for number, name in enumerate(names, 1)}, indent=1)
    for folder in (out, out / QPC) if is_compiled else (out,):
        folder.mkdir(exist_ok=True)
        (folder / ADAPTER_IDS).write_bytes(f"{ids}\n".encode())


def _obstacles(export: Path, spec: ProgramSpec, shapes: Shapes, hardware: Hardware) -> Iterator[str]:
    if hardware.sampler != "host":
        yield "vLLM reads logits, and no token that the card has drawn. Build with hw.sampler=host."
    if shapes.batch_size > 1:
        yield f"vLLM prefills one row at a time. Use full_batch_size={shapes.batch_size}, not batch_size."
    if spec.part.shares_state and not all(STATE_TAG in port.name for port in spec.interface.states):
        yield f"Disaggregated vLLM finds the states by a tag. Build with hw.state_tag={STATE_TAG}."
    if SEQUENCE_LENGTHS in spec.interface.names:
        original = spec.interface.original_context
        yield f"vLLM sends no lengths for LongRoPE to switch by. Build with ctx_len={original} or less."
    if spec.interface.draft_head:
        yield "vLLM runs no draft head, and takes no hidden states. Build with speculation.method=lookup."
    if spec.context.guesses and spec.interface.vision is not None:
        yield "vLLM checks no guesses for a model that takes images. Remove the keys under speculation."
    if LOOKAHEAD in spec.interface.names:
        yield "vLLM does not say which tokens attend to later ones. Build with model.vision=false."
    if spec.interface.vision is None and _has_mrope(export):
        yield "vLLM sends this model four rows of positions, which need its tower. Remove model.vision=false."


def _has_mrope(export: Path) -> bool:
    """Say whether the model's rotary embedding has several axes, even if text gives them all one position."""
    nodes = ir.load(export / KERNELS_FILE).graph if (export / KERNELS_FILE).is_file() else ()
    return any(node.op_type == "Angles" and any(attributes(node)["axes"]) for node in nodes)
