"""The load stage. It reads configs and tensor headers, and leaves the weights where they are."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from stages.errors import UnsupportedError
from stages.lib.models.architecture import CONFIG_FILE
from stages.lib.models.checkpoints import files
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.headers import stored_tensors
from stages.lib.models.checkpoints.parameters import ParameterIndex, WeightFiles
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.checkpoints.quantisation import Quantisation, read_quantisation
from stages.lib.models.config import cut_layers, instantiate, normalise, parse_config, sections
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.rope import rope_settings
from stages.load import inventory
from stages.load.description import model_facts, tower_names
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


def run(out: Path, options: LoadOptions, progress: Progress, *, checkpoint: Checkpoint) -> None:
    """Write the model's facts, its normalised config, the index of its parameters and its tokenizer."""
    model = _from_config(checkpoint, options, progress)
    pieces: dict[str, Piece] = {}
    if checkpoint.weights:
        model, pieces = _with_weights(model, checkpoint, options, progress)
    tower_stored = not checkpoint.weights or tower_names(model.empty) <= pieces.keys()
    text = write_tokenizer(out / TOKENIZER_FOLDER, checkpoint, model.published, progress)
    write_generation_config(out, checkpoint, model.published, progress)
    stops = stop_token_ids(checkpoint, parse_config(model.published), text, progress)
    replace(_facts(model, checkpoint, options, tower_stored, progress), stop_token_ids=stops).write(out)
    (out / CONFIG_FILE).write_bytes(f"{json.dumps(model.normalised, indent=1, sort_keys=True)}\n".encode())
    ParameterIndex(pieces).write(out)


def describe(checkpoint: Checkpoint, options: LoadOptions) -> ModelFacts:
    """Return the facts that the small files give, without the weights or the tokenizer's stop tokens."""
    progress = Progress()
    return _facts(_from_config(checkpoint, options, progress), checkpoint, options, True, progress)


def _from_config(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> _Model:
    if len(checkpoint.parts) > 1:
        raise UnsupportedError(f"{checkpoint.parts[1].label} is a PEFT adapter. Merge it into its base.")
    published = read_document(checkpoint.path(files.CONFIG, progress))
    quantisation = read_quantisation(
        published, optional_document(checkpoint, files.MODELOPT_CONFIG, progress)
    )
    config = parse_config(published)
    text = config.get_text_config()
    notes = _miniature_notes(checkpoint, progress) + _rope_notes(published, text)
    notes += _idle_adapter_notes(checkpoint)
    if options.layers is not None and options.layers != (total := text.num_hidden_layers):
        config = cut_layers(config, options.layers)
        notes.append(f"Cut to the first {options.layers} of {total} layers: for trials, not for real output.")
    normalised = normalise(config)
    return _Model(published, normalised, instantiate(parse_config(normalised)), quantisation, tuple(notes))


def _with_weights(
    model: _Model, checkpoint: Checkpoint, options: LoadOptions, progress: Progress
) -> tuple[_Model, dict[str, Piece]]:
    stored, read_into = (
        stored_tensors(checkpoint.parts[0], progress),
        WeightFiles(checkpoint, progress).read_into,
    )
    assignment = assign_tensors(model.empty, gather_quantised(stored.pieces, model.quantisation, read_into))
    unused, notes = set_activation_scales_aside(assignment.unused)
    notes += inventory.leftover_notes(model.empty, unused, options.layers)
    notes += inventory.duplicate_notes(stored.duplicates)
    if inventory.breaks_ties(model.empty, assignment.pieces, read_into):
        for section in sections(model.normalised):
            if "tie_word_embeddings" in section:
                section["tie_word_embeddings"] = False
        model = replace(model, empty=instantiate(parse_config(model.normalised)))
        notes.append("The config ties the output matrix to the embedding, but they differ: both are kept.")
    pieces = inventory.complete(model.empty, assignment.pieces, optional=tower_names(model.empty))
    inventory.check_computed_tables(model.empty, pieces, WeightFiles(checkpoint, progress).read_into)
    return replace(model, notes=(*model.notes, *notes)), pieces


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
    return replace(facts, split_images=options.split_images)


def _miniature_notes(checkpoint: Checkpoint, progress: Progress) -> list[str]:
    try:
        marker = files.MiniatureMarker.parse(
            json.dumps(optional_document(checkpoint, files.MINIATURE, progress))
        )
    except RecordError:  # There is no such file, or it is not ours.
        return []
    real = f"model={marker.real_preset or '<Hub id or folder>'}"
    return [f"This is a miniature with random weights, so its text means nothing. The real model is {real}."]


def _idle_adapter_notes(checkpoint: Checkpoint) -> list[str]:
    if files.ADAPTER_CONFIG not in checkpoint.files or len(checkpoint.parts) > 1:
        return []
    return [
        "Warning: a PEFT adapter lies beside the weights. It is not applied, as they may hold it already. "
        "To apply it as transformers does, name the same checkpoint as model.adapter too."
    ]


def _rope_notes(published: dict[str, Any], text: PreTrainedConfig) -> list[str]:
    thetas = sorted({str(settings.get("rope_theta")) for settings in rope_settings(text)})
    if not thetas or re.search(r'"(\w*theta\w*|rotary_\w*base)": [\d\[]', json.dumps(published)):
        return []
    return [f"config.json gives no rope_theta, so transformers' default is used: {', '.join(thetas)}."]
