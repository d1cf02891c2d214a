"""Makes a program a model of lm-evaluation-harness, which treats text as the harness's `hf` model does."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from stages.errors import InputError, StageError, UnsupportedError
from stages.evaluate.scoring import Pair, log_probabilities, predict
from stages.lib.runtime.completion import Completion
from stages.lib.runtime.generation import cancelling
from stages.lib.runtime.program import Program
from stages.lib.runtime.replies.formats import ReasoningFormat, reasoning_format
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.spans import Span
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation
from stages.lib.uses import require_generation
from stages.progress import Progress

# Otherwise `datasets` and `evaluate` report to their makers each time that they load something, even a file.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NEUTRAL = {"num_beams": 1}
"""At these values, generation settings that the runtime lacks change nothing."""


def end_of_reasoning(codec: TextCodec) -> str | None:
    """Return what the model writes between its reasoning and its answer, if its chat template tells."""
    reasoning = _reasoning(codec)
    return (reasoning.answer or reasoning.closing) if reasoning else None


def _reasoning(codec: TextCodec) -> ReasoningFormat | None:
    return reasoning_format("".join((codec.facts.templates or codec.facts.image_templates).values()))


class ProgramLM(TemplateLM):
    """Answers the harness's requests with an open program, which stays the caller's to close."""

    def __init__(
        self,
        program: Program,
        *,
        seed: int = 0,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`enable_thinking` goes to the chat template. An answer is what follows `think_end_token`."""
        require_generation(program.facts.use, "The harness")
        super().__init__()
        self._program, self._seed, self._progress = program, seed, progress or Progress()
        self._codec = program.codec
        self._codec.load()
        self._spell = partial(self._codec.decode, skip_special_tokens=False)
        self._enable_thinking = enable_thinking
        self._think_end = think_end_token or (end_of_reasoning(self._codec) if enable_thinking else None)
        self.max_length = program.sequences.max_length
        self.cut_prompts = 0
        """How many prompts have lost their start, because they were too long."""

    @property
    def eot_token_id(self) -> Any:
        return self._codec.facts.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        bos = self._codec.facts.bos_token_id
        return self.eot_token_id if bos is None else bos

    @cached_property
    def tokenizer_name(self) -> str:
        """The harness caches prompts under this name, so it covers all that shapes them."""
        known_by = self._codec.digest(), self._enable_thinking
        return (
            f"{self._codec.facts.tokenizer_class}-{hashlib.sha256(repr(known_by).encode()).hexdigest()[:16]}"
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._spell([self.prefix_token_id]))
        return self._codec.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self._codec.has_template:
            raise InputError("The checkpoint has no chat template. Evaluate it without apply_chat_template.")
        arguments = {"continue_final_message": not add_generation_prompt}
        if self._enable_thinking is not None:
            arguments["enable_thinking"] = self._enable_thinking
        if chat_history[0]["role"] == "system" and not self._takes_system_message:
            chat_history = chat_history[1:]
        return self._codec.render(Conversation(chat_history, template_arguments=arguments))

    @cached_property
    def _takes_system_message(self) -> bool:
        """Our renderer would give it to the user, and the scores would not compare with those of `hf`."""
        trial = Conversation([{"role": role, "content": "Hello"} for role in ("system", "user")])
        with suppress(InputError):
            if not self._codec.notes(trial):
                return True
        self._progress.note("The chat template takes no system message, so tasks lose their descriptions.")
        return False

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        reasoning = _reasoning(self._codec)
        opening = reasoning.opening.rstrip() if reasoning else ()
        if self._enable_thinking or any(each.args[0].rstrip().endswith(opening) for each in requests):
            raise InputError(
                "A task scores given answers, which would stand where the model reasons. Set "
                "evaluate.enable_thinking=false, or if the template has no such switch, "
                "evaluate.apply_chat_template=false."
            )
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                pairs.append(Pair(*make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (total, _) in zip(owners, self._score(pairs), strict=True):
            totals[index] += total
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        settings: list[Any] = [normalize_gen_kwargs(request.args[1]) for request in requests]
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        rooms = [self._room(each["max_gen_toks"]) for each in settings]
        self._note_cut(sum(len(prompt) > room for prompt, room in zip(prompts, rooms, strict=True)))
        with self._progress.task("Generating answers", len(requests)) as advance:
            spans = [Span(prompt[-room:]) for prompt, room in zip(prompts, rooms, strict=True)]
            completions = self._program.submit(spans, [self._decoding(each) for each in settings])
            with cancelling(completions):
                for completion in completions:
                    completion.wait()
                    advance(1)
        return [
            postprocess_generated_text(text, each["until"], self._think_end)
            for text, each in zip(self._texts(completions), settings, strict=True)
        ]

    def _texts(self, completions: Sequence[Completion]) -> list[str]:
        """Return what was written. Of special tokens, it spells only those that end the reasoning."""
        if not (end := self._think_end):
            return [self._codec.decode(each.token_ids) for each in completions]
        texts, unfinished = [], 0
        for completion in completions:
            (stream := self._codec.stream()).keep(end)
            texts.append("".join(map(stream.push, completion.token_ids)) + stream.flush())
            unfinished += completion.finish_reason == "length" and end not in texts[-1]
        if unfinished:
            self._progress.note(
                f"Warning: {unfinished} answers were cut before {end}, so their reasoning is scored. "
                "Raise evaluate.gen_kwargs.max_gen_toks."
            )
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [Pair(context[-self._room(len(rest) - 1) :], rest) for _, context, rest in requests]
        self._note_cut(sum(pair.context != each[1] for pair, each in zip(pairs, requests, strict=True)))
        return self._score(pairs)

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would give it."""
        if not all(pair.context and pair.continuation for pair in pairs):
            raise InputError("A task has a context or an answer without tokens. Check its `doc_to_` keys.")
        totals, is_greedy = [0.0] * len(pairs), [True] * len(pairs)
        with self._progress.task("Scoring tokens", sum(len(pair.continuation) for pair in pairs)) as advance:
            for index, tokens, logits in predict(self._program.sequences, pairs):
                token_ids = pairs[index].continuation[tokens]
                totals[index] += float(log_probabilities(logits, token_ids).sum())
                is_greedy[index] &= logits.argmax(-1).tolist() == list(token_ids)
                if math.isnan(totals[index]):
                    raise StageError("The program's logits are not finite. Build with a wider precision.")
                advance(len(logits))
        return list(zip(totals, is_greedy, strict=True))

    def _room(self, following: int) -> int:
        """Return how many tokens of context fit before that many others."""
        if following >= self.max_length:
            raise InputError(
                f"A task needs room for about {following} tokens after its prompt, and ctx_len is "
                f"{self._program.ctx_len}. Build with a larger one."
            )
        return self.max_length - following

    def _note_cut(self, count: int) -> None:
        self.cut_prompts += count
        if count:
            self._progress.note(
                f"Warning: {count} prompts lose their start to fit ctx_len={self._program.ctx_len}."
            )

    def _decoding(self, settings: dict[str, Any]) -> Decoding:
        stops = [stop for stop in settings["until"] if stop]
        # An answer's text leaves special tokens out, so a stop string that is one is looked for by its id.
        spellings = (self._codec.encode(stop, add_special_tokens=False) for stop in stops)
        special = [ids[0] for ids in spellings if len(ids) == 1 and not self._codec.decode(ids)]
        return Decoding(
            max_new_tokens=settings["max_gen_toks"],
            sampling=self._sampling(settings),
            stop=[] if self._think_end else stops,  # They end the answer, and not the reasoning before it.
            stop_token_ids=[self.eot_token_id, *special],
        )

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        for name in sorted(settings.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING}):
            if settings[name] not in (None, _NEUTRAL.get(name)):
                raise UnsupportedError(
                    f"A task generates with {name}={settings[name]}, which programs lack. Remove it."
                )
        temperature = float(settings.get("temperature", 1.0)) if settings["do_sample"] else 0.0
        given: dict[str, Any] = {name: settings[name] for name in _SAMPLING if name in settings}
        # As with `hf`, the checkpoint's own settings hold wherever the task gives none.
        sampling = self._program.sampling(
            checkpoint_settings=settings["do_sample"] or None, **given | {"temperature": temperature}
        )
        return replace(sampling, seed=self._seed)
