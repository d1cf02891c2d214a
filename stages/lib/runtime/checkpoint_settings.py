"""Reads the way of sampling that a checkpoint recommends in its generation_config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stages.errors import InputError
from stages.lib.runtime.sampling import Sampling

_DRAWING: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
"""These are transformers' defaults, which hold where a checkpoint samples and does not name them."""
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens")
_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_LACKING: dict[str, Any] = {
    "bad_words_ids": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "top_h": None,
    "typical_p": 1,
}
"""Settings that change transformers' answer and that programs lack, each with the value that does nothing."""


class CheckpointSettings:
    """The settings of one checkpoint. A bad one is an error only for a caller who asks for them."""

    def __init__(self, config: Mapping[str, Any], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._draws = bool(config.get("do_sample"))
        neutral: dict[str, Any] = _PENALTIES | {name: [] for name in _TOKEN_LISTS}
        self._named = _differing(config, (dict.fromkeys(_DRAWING) if self._draws else {}) | neutral)
        self._lacking = _differing(config, _LACKING)

    def sampling(self, **given: Any) -> Sampling:
        """Return the checkpoint's sampling, with the given settings in place of its own."""
        settings = (_DRAWING if self._draws else {}) | self._named
        try:
            for name in settings.keys() & _TOKEN_LISTS:
                settings[name] = tuple(token for token in settings[name] if 0 <= token < self._vocab_size)
            own = Sampling(**{name: value for name, value in settings.items() if name not in given})
        except (InputError, TypeError) as error:
            raise InputError(
                f"The checkpoint's generation_config.json cannot be applied: {error} "
                "Correct the file, or give your own settings."
            ) from error
        return replace(own, **given)

    def notes(self, *, applied: bool, given: Mapping[str, Any]) -> tuple[str, ...]:
        """Return a note on whichever of the settings had no effect."""
        if applied:
            unused, remedy = self._lacking, "which programs lack"
        else:
            named = ({"do_sample": True} if self._draws and "temperature" not in given else {}) | self._named
            unused = {name: value for name, value in named.items() if name not in given}
            remedy = "which --checkpoint-settings (checkpoint_settings=True) would apply"
        listed = ", ".join(name if isinstance(x, list) else f"{name}={x}" for name, x in unused.items())
        return (f"The checkpoint's generation_config.json sets {listed}, {remedy}.",) if unused else ()


def _differing(config: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name, value in neutral.items() if config.get(name) not in (None, value)}
