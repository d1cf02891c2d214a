"""The load stage. It reads configs and tensor headers, and leaves the weights where they are."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from stages.errors import InputError, UnsupportedError
from stages.lib.models.architecture import CONFIG_FILE
from stages.lib.models.checkpoints import files
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.headers import StoredTensors, stored_tensors
from stages.lib.models.checkpoints.parameters import ParameterIndex, WeightFiles
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.checkpoints.quantisation import Quantisation, read_quantisation
from stages.lib.models.config import cut_layers, instantiate, normalise, parse_config, sections
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.rope import rope_settings
from stages.lib.uses import DEFAULT_USE, find_use, use_names
from stages.load import inventory
from stages.load.adapter_config import LoraConfig
from stages.load.chat_template import read_template
from stages.load.description import model_facts, tower_names
from stages.load.draft_head import head_pieces
from stages.load.gguf.checkpoint import GgufCheckpoint, with_small_files
from stages.load.merging import merge_adapter
from stages.load.names import assign_tensors
from stages.load.options import LoadOptions
from stages.load.quantised import gather_quantised, set_activation_scales_aside
from stages.load.tokenizer import (
    optional_document,
    stop_token_ids,
    write_generation_config,
    write_tokenizer,
)
from stages.load.tower import NoTowerError, tower_facts
from stages.progress import Progress
from stages.records import RecordError


@dataclass(frozen=True)
class _Model:
    """A model as far as it has been understood."""

    published: dict[str, Any]
    normalised: dict[str, Any]
    empty: PreTrainedModel
    quantisation: Quantisation
    notes: tuple[str, ...]
    lora: LoraConfig | None
    untrained: str | None
    use: str
    is_cut: bool
    head: dict[str, Piece] = field(default_factory=dict)
    """The parameters of its draft head."""


def run(
    out: Path,
    options: LoadOptions,
    progress: Progress,
    *,
    checkpoint: Checkpoint,
    files: Mapping[str, Path] | None = None,
) -> None:
    """Write the model's facts, its normalised config, the index of its parameters and its tokenizer."""
    template = read_template(files["chat_template"]) if files else None
    with with_small_files(checkpoint, progress) as readable:
        _write(out, readable, options, template, progress)


def _write(
    out: Path, checkpoint: Checkpoint, options: LoadOptions, template: str | None, progress: Progress
) -> None:
    model = _from_config(checkpoint, options, progress)
    pieces: dict[str, Piece] = {}
    if checkpoint.parts[0].weights:
        model, pieces = _with_weights(model, checkpoint, options, progress)
        if model.lora:
            model, pieces = _with_adapter(model, model.lora, pieces, checkpoint, options, progress)
    tower_stored = not pieces or tower_names(model.empty) <= pieces.keys()
    text = write_tokenizer(out / TOKENIZER_FOLDER, checkpoint, model.published, progress, template)
    facts = _facts(model, checkpoint, options, tower_stored, progress)
    if find_use(model.use).generates:
        write_generation_config(out, checkpoint, model.published, progress)
        stops = stop_token_ids(checkpoint, parse_config(model.published), text, progress)
        facts = replace(facts, stop_token_ids=stops)
    facts.write(out)
    (out / CONFIG_FILE).write_bytes(f"{json.dumps(model.normalised, indent=1, sort_keys=True)}\n".encode())
    ParameterIndex(pieces, model.head).write(out)


def describe(checkpoint: Checkpoint, options: LoadOptions) -> ModelFacts:
    """Return the facts that the small files give, without the weights or the tokenizer's stop tokens."""
    progress = Progress()
    with with_small_files(checkpoint, progress) as readable:
        return _facts(_from_config(readable, options, progress), readable, options, True, progress)


def _from_config(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> _Model:
    _refuse_idle_adapter(checkpoint)
    published = read_document(checkpoint.path(files.CONFIG, progress))
    quantisation = _quantisation(checkpoint, published, progress)
    use = options.use or _inferred_use(checkpoint, progress)
    added, model_class = find_use(use).configure(checkpoint, progress), find_use(use).model_class
    config = parse_config(published | added)
    model_class(config)  # It refuses a model that the use cannot take, before anything else is read.
    text = config.get_text_config()
    notes = _miniature_notes(checkpoint, progress)
    untrained = "it is a miniature with random weights" if notes else None
    notes += _rope_notes(published, text)
    is_cut = False
    if options.layers is not None and options.layers != (total := text.num_hidden_layers):
        is_cut = True
        config = cut_layers(config, options.layers)
        notes.append(f"Cut to the first {options.layers} of {total} layers: for trials, not for real output.")
        untrained = untrained or f"it is cut to its first {options.layers} of {total} layers"
    normalised = normalise(config) | added
    lora, empty = _lora(checkpoint, progress), instantiate(parse_config(normalised), model_class)
    return _Model(published, normalised, empty, quantisation, tuple(notes), lora, untrained, use, is_cut)


def _inferred_use(checkpoint: Checkpoint, progress: Progress) -> str:
    return next(
        (name for name in use_names() if find_use(name).recognises(checkpoint, progress)), DEFAULT_USE
    )


def _quantisation(checkpoint: Checkpoint, published: dict[str, Any], progress: Progress) -> Quantisation:
    try:
        return read_quantisation(published, optional_document(checkpoint, files.MODELOPT_CONFIG, progress))
    except UnsupportedError as error:
        if len(checkpoint.parts) == 1:
            raise
        base, adapter = checkpoint.parts  # QLoRA's adapters name the bitsandbytes copy of their base.
        raise UnsupportedError(
            f"The adapter's base, {base.location}, cannot be read. {error} To merge the adapter into that "
            f"release, give model=RELEASE model.adapter={adapter.location.source}."
        ) from error


def _with_weights(
    model: _Model, checkpoint: Checkpoint, options: LoadOptions, progress: Progress
) -> tuple[_Model, dict[str, Piece]]:
    base = checkpoint.parts[0]
    stored = (
        StoredTensors(base.tensors, [])
        if isinstance(base, GgufCheckpoint)
        else stored_tensors(base, progress)
    )
    read_into = WeightFiles(checkpoint, progress).read_into
    tensors = gather_quantised(stored.pieces, model.quantisation, read_into)
    assignment = assign_tensors(model.empty, tensors)
    unused, notes = set_activation_scales_aside(assignment.unused)
    inventory.refuse_lost_terms(model.empty, {name: tensors[name] for name in unused}, read_into)
    head, head_notes = head_pieces(model.empty, {name: tensors[name] for name in unused}, is_cut=model.is_cut)
    notes += head_notes + inventory.leftover_notes(model.empty, unused, options.layers)
    notes += inventory.duplicate_notes(stored.duplicates)
    if inventory.breaks_ties(model.empty, assignment.pieces, read_into):
        model = _with_setting(model, "tie_word_embeddings", True, False)
        notes.append("The config ties the output matrix to the embedding, but they differ: both are kept.")
    pieces = inventory.complete(model.empty, assignment.pieces, optional=tower_names(model.empty))
    inventory.check_computed_tables(model.empty, pieces, WeightFiles(checkpoint, progress).read_into)
    return replace(model, notes=(*model.notes, *notes), head=head), pieces


def _lora(checkpoint: Checkpoint, progress: Progress) -> LoraConfig | None:
    if len(checkpoint.parts) == 1:
        return None
    return LoraConfig.parse(read_document(checkpoint.path(files.ADAPTER_CONFIG, progress)))


def _with_adapter(
    model: _Model,
    lora: LoraConfig,
    pieces: dict[str, Piece],
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Progress,
) -> tuple[_Model, dict[str, Piece]]:
    stored = stored_tensors(checkpoint.parts[1], progress)
    read_into = WeightFiles(checkpoint, progress).read_into
    merged = merge_adapter(model.empty, pieces, stored.pieces, lora, options.layers)
    notes = merged.notes
    if merged.vocab_size != (before := model.empty.config.get_text_config().vocab_size):
        model = _with_setting(model, "vocab_size", before, merged.vocab_size)
    if inventory.breaks_ties(model.empty, merged.pieces, read_into):
        model = _with_setting(model, "tie_word_embeddings", True, False)
        notes.append("With the adapter, the output matrix differs from the embedding, so both are kept.")
        if inventory.breaks_ties(model.empty, merged.pieces, read_into):
            raise UnsupportedError(
                "The adapter changes one use of a weight that the model shares, so it cannot be merged. "
                "Train it without the shared modules."
            )
    pieces = inventory.complete(model.empty, merged.pieces, optional=tower_names(model.empty))
    return replace(model, notes=(*model.notes, *notes)), pieces


def _with_setting(model: _Model, key: str, old: Any, new: Any) -> _Model:
    """Change a setting in every section of the config that has the `old` value."""
    for section in sections(model.normalised):
        if section.get(key) == old:
            section[key] = new
    return replace(model, empty=instantiate(parse_config(model.normalised), find_use(model.use).model_class))


def _facts(
    model: _Model, checkpoint: Checkpoint, options: LoadOptions, tower_stored: bool, progress: Progress
) -> ModelFacts:
    vision, notes = None, model.notes
    try:
        if options.vision is not False:
            sources = (model.empty, checkpoint, model.published, progress)
            vision = tower_facts(*sources, is_stored=tower_stored, is_demanded=bool(options.vision))
    except NoTowerError as cause:
        if options.vision:
            raise UnsupportedError(
                f"model.vision=true, but {cause}. Leave it out to build for text only."
            ) from cause
        if getattr(model.empty.config, "vision_config", None) is not None:
            notes += (f"Built for text only, because {cause}.",)
    facts = model_facts(model.empty, model.published.get("architectures"), vision, notes)
    facts = replace(facts, use=model.use, use_settings=find_use(model.use).describe(checkpoint, progress))
    sizes = replace(facts.sizes, head_parameters=sum(math.prod(piece.shape) for piece in model.head.values()))
    return replace(facts, sizes=sizes, split_images=options.split_images, untrained=model.untrained)


def _miniature_notes(checkpoint: Checkpoint, progress: Progress) -> list[str]:
    try:
        marker = files.MiniatureMarker.parse(
            json.dumps(optional_document(checkpoint, files.MINIATURE, progress))
        )
    except RecordError:  # There is no such file, or it is not ours.
        return []
    real = f"model={marker.real_preset or '<Hub id or folder>'}"
    return [f"This is a miniature with random weights, so its text means nothing. The real model is {real}."]


def _refuse_idle_adapter(checkpoint: Checkpoint) -> None:
    if files.ADAPTER_CONFIG in checkpoint.files and len(checkpoint.parts) == 1:
        own = checkpoint.location
        places = {"": own.source, "_revision": own.revision, "_subfolder": own.subfolder}
        keys = " ".join(f"model.adapter{suffix}={place}" for suffix, place in places.items() if place)
        raise InputError(
            f"{own} holds both a model and a PEFT adapter, and nothing says whether the adapter is merged "
            f"into the weights already. If it is, add model.adapter={files.NO_ADAPTER}. To merge it now, as "
            f"transformers does, add {keys}."
        )


def _rope_notes(published: dict[str, Any], text: PreTrainedConfig) -> list[str]:
    thetas = sorted({str(settings.get("rope_theta")) for settings in rope_settings(text)})
    if not thetas or re.search(r'"(\w*theta\w*|rotary_\w*base)": [\d\[]', json.dumps(published)):
        return []
    return [f"config.json gives no rope_theta, so transformers' default is used: {', '.join(thetas)}."]
