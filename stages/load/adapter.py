"""The adapter stage stores one of `model.adapters` as factors, which are added to products as they run.

What an adapter changes is found just as for one that is merged. Whatever is not a plain pair of factors on a
linear layer inside a decoder layer is then refused by name.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.factors import FACTORS_FILE, MOST_RANK, AdapterIndex, Factor, Update
from stages.lib.ir.weight_spec import WeightSpec, WeightSpecs
from stages.lib.models.architecture import decoder_layers, empty_model, read_config
from stages.lib.models.checkpoints import files
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.headers import stored_tensors
from stages.lib.models.checkpoints.parameters import ParameterIndex, WeightFiles
from stages.lib.models.checkpoints.pieces import Adapted, Piece
from stages.lib.models.checkpoints.updates import LowRank
from stages.lib.models.config import parse_config
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.load.adapter_config import LoraConfig
from stages.load.description import tower_names
from stages.load.gguf.checkpoint import with_small_files
from stages.load.merging import merge_adapter
from stages.load.options import AdapterOptions
from stages.load.tokenizer import stop_token_ids, write_tokenizer
from stages.progress import Progress

_MERGE = "To merge it into a program of its own, give it as model.adapter."
_OF_LINEAR_LAYERS = ("matrix", "sensitive", "control")


def run(
    out: Path,
    options: AdapterOptions,
    progress: Progress,
    *,
    model: Path,
    graphs: Mapping[str, Path],
    checkpoint: Checkpoint,
) -> None:
    """`checkpoint` is the base with this adapter."""
    try:
        changes = _changes(model, WeightSpecs.read(graphs[options.graph]), checkpoint, options, progress)
        if not options.base_tokenizer:
            with with_small_files(checkpoint, progress) as readable:
                _refuse_other_text(model, readable, options.name, progress)
        _write(out, changes, checkpoint, options.dtype, progress)
    except InputError as error:
        raise type(error)(f"model.adapters.{options.name}: {error}") from error


def _changes(
    model: Path, specs: WeightSpecs, checkpoint: Checkpoint, options: AdapterOptions, progress: Progress
) -> dict[Update, LowRank]:
    config = LoraConfig.parse(read_document(checkpoint.path(files.ADAPTER_CONFIG, progress)))
    network, base = empty_model(read_config(model)), ParameterIndex.read(model).parameters
    stored = stored_tensors(checkpoint.parts[1], progress).pieces
    merged = merge_adapter(network, base, stored, config, options.layers).pieces
    unbuilt = set() if ModelFacts.read(model).vision else tower_names(network)
    places, changes = dict(_places(network, specs.weights, base)), {}
    for name, piece in merged.items():
        if piece is base[name] or name in unbuilt:
            continue
        change = _plain_factors(name, piece, base[name])
        if name not in places:
            raise UnsupportedError(
                f"The adapter changes {name}, but a request can choose only changes to the linear layers "
                f"inside decoder layers, and not to experts, embeddings or a vision tower. {_MERGE}"
            )
        spec, first_row = places[name]
        (rank, inputs), (outputs, _) = change.a.shape, change.b.shape
        if rank > MOST_RANK:
            raise UnsupportedError(f"The adapter has the rank {rank}, and the most is {MOST_RANK}. {_MERGE}")
        place = spec.parameters[0], spec.shape[0], first_row, (outputs, inputs)
        changes[Update(name, *place, rank, change.scale, change.transposed)] = change
    if not changes:
        raise InputError("The adapter changes nothing that this build has. Leave it out.")
    return changes


def _places(
    network: Any, specs: tuple[WeightSpec, ...], base: Mapping[str, Piece]
) -> Iterator[tuple[str, tuple[WeightSpec, int]]]:
    """Yield each parameter of a decoder layer's linear layers, with its matrix and its first row in that."""
    stack = decoder_layers(network)
    prefix = next(f"{name}." for name, module in network.named_modules() if module is stack)
    for spec in specs:
        if spec.role in _OF_LINEAR_LAYERS and spec.parameters[0].startswith(prefix):
            first_row = 0
            for name in spec.parameters:
                yield name, (spec, first_row)
                first_row += base[name].shape[0]


def _plain_factors(name: str, piece: Piece, base: Piece) -> LowRank:
    if not (isinstance(piece, Adapted) and piece.base is base):
        what = f"replaces all of {name} (modules_to_save, bias or save_embedding_layers)"
    elif not isinstance(change := piece.updates[0], LowRank):
        what = f"trains {name} itself (lora_bias or trainable_token_indices)"
    elif change.magnitudes:
        what = f"rescales {name} (use_dora)"
    else:
        return change
    raise UnsupportedError(f"The adapter {what}, and a request can choose only plain LoRA. {_MERGE}")


def _refuse_other_text(model: Path, checkpoint: Checkpoint, name: str, progress: Progress) -> None:
    """All requests share the base's tokenizer, so an adapter's own must be a copy, as trainers save one."""
    own = checkpoint.parts[1].files
    if files.GENERATION_CONFIG not in own and not any(map(files.is_tokenizer_file, own)):
        return
    published = read_document(checkpoint.path(files.CONFIG, progress))
    with TemporaryDirectory() as scratch:
        folders = Path(scratch, TOKENIZER_FOLDER), model / TOKENIZER_FOLDER
        theirs, ours = (
            write_tokenizer(folders[0], checkpoint, published, progress),
            TextFacts.read(folders[1]),
        )
        stops = stop_token_ids(checkpoint, parse_config(published), theirs, progress)
        differences = {
            "vocabulary": _tokens(folders[0]) != _tokens(folders[1]),
            "chat template": theirs.templates not in ({}, ours.templates),
            "stop tokens": not {*stops} <= {*ModelFacts.read(model).stop_token_ids},
        }
    if differing := [what for what, differs in differences.items() if differs]:
        raise UnsupportedError(
            f"The adapter has its own {' and '.join(differing)}, but all requests share the base's. If the "
            f"base's will do, give model.adapters.{name}={{source: SOURCE, base_tokenizer: true}}. {_MERGE}"
        )


def _tokens(folder: Path) -> tuple[Any, dict[int, str]] | None:
    if not (path := folder / VOCABULARY_FILE).is_file():
        return None
    document = json.loads(path.read_bytes())
    return document["model"]["vocab"], {token["id"]: token["content"] for token in document["added_tokens"]}


def _write(
    out: Path, changes: Mapping[Update, LowRank], checkpoint: Checkpoint, dtype: str, progress: Progress
) -> None:
    read_into = WeightFiles(checkpoint, progress).read_into
    with (out / FACTORS_FILE).open("wb") as file:
        for update, change in changes.items():
            for factor in (change.a, change.b):
                if not (np.abs(values := factor.read(read_into)) <= np.finfo(np.float16).max).all():
                    raise InputError(
                        f"The adapter's factors for {update.parameter} are not finite in float16, so its "
                        "training has diverged. Give an earlier checkpoint."
                    )
                file.write(Factor.of(values, dtype).encode())
    AdapterIndex(dtype, tuple(changes)).write(out)
