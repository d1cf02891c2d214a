"""Reads how a checkpoint wants its tokens chosen, from its generation_config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stages.errors import InputError, UnsupportedError
from stages.lib.runtime.sampling.sampler import Sampling

# Each table gives a setting with the value that holds where the file does not name it.
_RULES: dict[str, Any] = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}
"""transformers applies these at any temperature, so its greedy answer depends on them."""
_DRAWING: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
"""transformers applies these where the checkpoint sets `do_sample`."""
_SERVERS_PENALTIES: dict[str, Any] = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
"""Checkpoints name these for servers. transformers lacks them, so they must not change a greedy answer."""
_LACKING_RULES: dict[str, Any] = {
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "watermarking_config": None,
}
_LACKING_DRAWING: dict[str, Any] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_REMEDY = "Correct the file, or ignore it with --no-checkpoint-settings (checkpoint_settings=False)."


class CheckpointSettings:
    """The settings of one checkpoint. A bad one is an error only for a call that would apply it."""

    def __init__(self, config: Mapping[str, Any], vocab_size: int, stop_token_ids: Sequence[int]) -> None:
        self._config, self._vocab_size, self._stop_token_ids = config, vocab_size, tuple(stop_token_ids)
        self._draws = bool(config.get("do_sample"))
        self.says_whether_to_sample = config.get("do_sample") is not None

    def sampling(self, applied: bool | None, **given: Any) -> Sampling:
        """Return the checkpoint's settings, with the given ones in their place.

        If `applied` is None, only those apply that transformers' greedy answer depends on. If it is True,
        the checkpoint's way of sampling applies too. If it is False, the file is ignored.
        """
        sampling = Sampling(**given)  # A mistake of the caller's is not blamed on the file.
        if applied is not False:
            own, lacking = self._named(_RULES), self._named(_LACKING_RULES)
            if applied and self._draws:
                own |= _DRAWING | self._named(_DRAWING)
            if applied and (own | given).get("temperature"):
                own |= self._named(_SERVERS_PENALTIES)
                lacking |= self._named(_LACKING_DRAWING) if self._draws else {}
            if lacking:
                raise UnsupportedError(
                    f"The checkpoint's generation_config.json sets {_listed(lacking)}, which programs lack, "
                    f"so the answer would not be that of transformers. {_REMEDY}"
                )
            sampling = self._added(sampling, {name: own[name] for name in own.keys() - given.keys()})
        if sampling.min_length or sampling.min_new_tokens:
            return replace(sampling, stop_token_ids=(*self._stop_token_ids, *sampling.stop_token_ids))
        return sampling

    def notes(self, applied: bool | None, given: Mapping[str, Any]) -> tuple[str, ...]:
        """Return a note if the answer is greedy by default, though the checkpoint recommends sampling."""
        if applied is not None or not self._draws or "temperature" in given:
            return ()
        return (
            f"The answer is greedy. The checkpoint's generation_config.json sets "
            f"{_listed({'do_sample': True} | self._named(_DRAWING))}, "
            "which --checkpoint-settings (checkpoint_settings=True) would apply.",
        )

    def _named(self, usual: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name in usual if (x := self._config.get(name)) not in (None, usual[name])}

    def _added(self, sampling: Sampling, own: dict[str, Any]) -> Sampling:
        known = range(self._vocab_size)
        try:
            for name in own.keys() & {"suppress_tokens", "begin_suppress_tokens"}:
                own[name] = tuple(token for token in own[name] if 0 <= token < self._vocab_size)
            if "bad_words_ids" in own:  # transformers never bans the file's own stop tokens in this way.
                eos = self._config.get("eos_token_id")
                stops = [[token] for token in (eos if isinstance(eos, list) else [eos])]
                own["bad_words_ids"] = tuple(
                    tuple(word) for word in own["bad_words_ids"] if word not in stops and word[-1] in known
                )
            if isinstance(own.get("stop_strings"), str):
                own["stop_strings"] = (own["stop_strings"],)
            if self._config.get("min_new_tokens") is not None:  # It replaces `min_length` in transformers.
                own.pop("min_length", None)
            return replace(sampling, **own)
        except (InputError, TypeError, LookupError) as error:
            raise InputError(
                f"The checkpoint's generation_config.json cannot be applied: {error} {_REMEDY}"
            ) from error


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(name if isinstance(x, list | dict) else f"{name}={x}" for name, x in settings.items())
