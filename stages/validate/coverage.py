"""Reports which of the boundaries where exports break the trials crossed."""

import numpy as np

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.outputs import ReferenceIndex
from stages.validate.harness import Harness
from stages.validate.trials import Trial


def coverage(harness: Harness, facts: ModelFacts, reference: ReferenceIndex) -> dict[str, bool]:
    """Return whether each boundary that applies to this program was crossed, by its description."""
    chunk, trials = harness.shapes.prefill_seq_len, harness.trials
    reach = max(trial.prompt + trial.steps for trial in trials)
    crossed = {
        "a prompt of more than two chunks": any(trial.prompt > 2 * chunk for trial in trials),
        "a prompt of one token": any(trial.prompt == 1 for trial in trials),
        "decode steps": any(trial.steps for trial in trials),
        "a second prompt after the first": len(harness.rounds) > 1,
        "real text, which needs the checkpoint's tokenizer": reference.has_tokenizer,
        "transformers' own reading of the checkpoint's tensors": reference.loaded_by_transformers,
        f"positions past {reach}": reach >= harness.shapes.ctx_len - 1,
    }
    if chunk > 1:
        crossed["a last chunk that is not full"] = any(trial.prompt % chunk for trial in trials)
    if harness.shapes.slots > 1:
        crossed["unequal rows in a batch"] = any(len(rows) > 1 for rows in harness.rounds)
    if facts.sliding_window and facts.sliding_window < harness.shapes.ctx_len:
        crossed[f"positions past the sliding window of {facts.sliding_window}"] = reach > facts.sliding_window
    if facts.vision:
        token = facts.vision.image_token_id
        grids = {grid for trial in trials for grid in trial.probe.grids}
        spans = [_image_chunks(trial, token, chunk) for trial in trials if trial.probe.grids]
        crossed |= {
            "an image of every compiled size": grids >= harness.grids,
            "an image that is not square": any(down != across for down, across in grids),
            "an image that spans chunks": any((np.diff(span) == 1).any() for span in spans),
            "two images with a whole chunk of text between": any((np.diff(span) > 1).any() for span in spans),
        }
    return crossed


def _image_chunks(trial: Trial, token: int, chunk: int) -> np.ndarray:
    """Return the indices of the chunks that hold image tokens."""
    return np.unique(np.flatnonzero(np.equal(trial.probe.token_ids[: trial.prompt], token)) // chunk)
