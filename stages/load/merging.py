"""Lays a LoRA adapter over a model's parameters. Every tensor of it finds its place, or is refused by name.

Only pieces are made here. The arithmetic is done whenever a later stage reads the rows.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from transformers import PreTrainedModel

from stages.errors import InputError
from stages.lib.models.architecture import decoder_layers, tied_groups
from stages.lib.models.checkpoints.pieces import Adapted, Joined, Piece, Rows
from stages.lib.models.checkpoints.stored import Stored
from stages.lib.models.checkpoints.updates import ReplacedRows, Update
from stages.load.adapter_config import LoraConfig, misfit
from stages.load.adapter_tensors import AdapterTensors, LoraModule, sort_tensors
from stages.load.inventory import is_of_cut_layer, summary
from stages.load.lora_targets import LoraTargets
from stages.load.names import Renamer, assign_tensors


@dataclass(frozen=True)
class Merged:
    pieces: dict[str, Piece]
    """Parameters that the base ties may now differ."""
    vocab_size: int
    notes: list[str]


def merge_adapter(
    model: PreTrainedModel,
    base: Mapping[str, Piece],
    stored: Mapping[str, Piece],
    config: LoraConfig,
    layers: int | None,
) -> Merged:
    """Return the `base` pieces with an adapter's `stored` tensors. `layers` is set if the model was cut."""
    return _Merger(model, base, config, layers).merge(sort_tensors(stored, config))


class _Merger:
    def __init__(
        self, model: PreTrainedModel, base: Mapping[str, Piece], config: LoraConfig, layers: int | None
    ) -> None:
        self._model, self._base, self._config, self._layers = model, base, config, layers
        self._pieces = dict(base)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._tied = {name: names for names in tied_groups(model) for name in names}
        paths = {module: name for name, module in model.named_modules()}
        ends = (paths.get(end) for end in (model.get_input_embeddings(), model.get_output_embeddings()))
        names = (f"{end}.{leaf}" for end in ends for leaf in ("weight", "bias"))
        self._by_token = [name for name in names if name in self._shapes]
        """The parameters that have a row for each token, with the embedding first."""
        self._absent: list[str] = []

    def merge(self, tensors: AdapterTensors) -> Merged:
        self._replace(tensors.wrapped, with_tied=True)
        self._replace(tensors.unwrapped, with_tied=True)
        copied = self._replace(tensors.copies, with_tied=False)
        tokens = self._token_updates(tensors.tokens, copied)
        before, after = self._shapes[self._by_token[0]][0], self._resize(tokens)
        self._check_shapes()
        self._lay_over({name: [update] for name, update in tokens.items()})
        self._lay_over(self._lora_updates(tensors.lora))
        changed = [name for name, piece in self._pieces.items() if piece is not self._base[name]]
        self._check_every_layer(changed)
        notes = [f"Merged a LoRA adapter into {len(changed)} of the model's {len(self._pieces)} tensors."]
        if after != before:
            notes.append(f"The adapter changes the vocabulary from {before} to {after} tokens.")
        if self._absent:
            notes.append(
                f"Left out of the adapter, since the base lacks its vision tower: {summary(self._absent)}."
            )
        return Merged(self._pieces, self._model.config.get_text_config().vocab_size + after - before, notes)

    def _replace(self, tensors: Mapping[str, Piece], *, with_tied: bool) -> set[str]:
        """Put whole tensors in the place of the base's, and return the names of those parameters."""
        if not tensors:
            return set()
        assignment = assign_tensors(self._model, tensors)
        for name in assignment.unused:
            self._refuse_unless_cut(name)
        for name, piece in assignment.pieces.items():
            if name in self._pieces:
                self._pieces |= dict.fromkeys(self._tied.get(name, [name]) if with_tied else [name], piece)
            else:
                self._absent.append(name)
        return set(assignment.pieces)

    def _token_updates(self, deltas: Mapping[str, Stored], copied: set[str]) -> dict[str, ReplacedRows]:
        """Return the trained rows of each matrix. An output matrix that is tied has the embedding's."""
        renamer = Renamer(self._model, self._shapes)
        own, unlisted = {}, {}
        for module, values in deltas.items():
            if not (found := renamer.find(f"{module}.weight")):
                raise misfit(f"it trains tokens of {module:.200}, which the model lacks")
            name, indices = found[0], self._config.token_indices(module)
            if not indices:
                unlisted[name] = module
            elif min(indices) >= 0 and values.shape == (len(indices), *self._shapes[name][1:]):
                own[name] = ReplacedRows(indices, values)
            else:
                raise misfit(
                    f"the trained tokens of {module} are {list(values.shape)}, for {len(indices)} indices "
                    f"and a matrix of {list(self._shapes[name])}"
                )
        embedding, *others = self._by_token
        tied = [name for name in others if name in self._tied.get(embedding, ()) and name not in copied]
        updates = (dict.fromkeys(tied, own[embedding]) if embedding in own else {}) | own
        if unknown := unlisted.keys() - updates.keys():
            raise misfit(f"it trains tokens of {unlisted[min(unknown)]}, which trainable_token_indices omits")
        return updates

    def _resize(self, tokens: Mapping[str, ReplacedRows]) -> int:
        """Give every parameter with a row for each token the adapter's vocabulary, and return its size."""
        before = self._shapes[self._by_token[0]][0]
        saved = {self._pieces[name].shape[:1] for name in self._by_token} - {(), (before,)}
        trained = [max(tokens[name].indices) + 1 for name in self._by_token if name in tokens]
        size = max(saved)[0] if saved else max([before, *trained])
        for name in self._by_token:
            piece, update = self._pieces[name], tokens.get(name)
            self._shapes[name] = (size, *self._shapes[name][1:])
            if piece is not self._base[name] or size == before:
                continue
            if size < before:
                self._pieces[name] = Rows(piece, 0, size)
            elif update and sum(before <= index < size for index in set(update.indices)) == size - before:
                # These rows only hold the places, which the update then fills.
                self._pieces[name] = Joined((piece, Rows(update.values, 0, size - before)))
            else:
                raise InputError(
                    f"The adapter grows the vocabulary from {before} to {size} tokens, but has no values for "
                    f"the new rows of {name}. Save it again with save_embedding_layers=True."
                )
        for name, update in tokens.items():
            if max(update.indices) >= self._shapes[name][0]:
                raise misfit(
                    f"it trains token {max(update.indices)}, and {name} has {self._shapes[name][0]} rows"
                )
        return size

    def _lora_updates(self, modules: list[LoraModule]) -> dict[str, list[Update]]:
        targets = LoraTargets(self._model, self._shapes, self._config)
        updates = defaultdict(list)
        for module, found in zip(modules, targets.updates(modules), strict=True):
            if not found:
                self._refuse_unless_cut(module.name)
            for name, update in found.items():
                updates[name].append(update)
        return updates

    def _check_shapes(self) -> None:
        for name, piece in self._pieces.items():
            if piece.shape != self._shapes[name]:
                raise misfit(
                    f"it stores {name} as {list(piece.shape)}, and the model has {list(self._shapes[name])}"
                )

    def _lay_over(self, updates: Mapping[str, list[Update]]) -> None:
        for name, each in updates.items():
            if name in self._pieces:
                self._pieces[name] = Adapted(self._pieces[name], tuple(each))
            else:
                self._absent.append(name)

    def _refuse_unless_cut(self, name: str) -> None:
        if not is_of_cut_layer(name, self._layers):
            raise misfit(f"it changes {name!r:.200}, which {type(self._model).__name__} lacks")

    def _check_every_layer(self, changed: list[str]) -> None:
        """Refuse an adapter that skips a layer which it targets, as one for a shallower model does."""
        stack = decoder_layers(self._model)
        prefix = next(name for name, module in self._model.named_modules() if module is stack)
        touched = {name.removeprefix(f"{prefix}.").partition(".")[0] for name in changed}
        for index, layer in enumerate(stack):
            if str(index) not in touched:
                for name, module in layer.named_modules(prefix=f"{prefix}.{index}"):
                    if hasattr(module, "weight") and self._config.surely_targets(name):
                        raise misfit(f"it targets {name}, but has no tensor for that layer")
