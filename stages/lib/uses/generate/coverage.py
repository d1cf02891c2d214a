"""Reports which of the boundaries where exports break the trials crossed."""

import numpy as np

from stages.lib.models.facts import ModelFacts
from stages.lib.uses.generate.harness import Harness
from stages.lib.uses.generate.outputs import ReferenceIndex
from stages.lib.uses.generate.trials import Trial


def coverage(harness: Harness, facts: ModelFacts, reference: ReferenceIndex) -> dict[str, bool]:
    """Return whether each case was tried, by its description. One that the shapes rule out is not listed."""
    chunk, trials, room = harness.shapes.prefill_seq_len, harness.trials, harness.shapes.ctx_len - 1
    reach = harness.reach
    crossed = {
        "a prompt of one token": any(trial.prompt == 1 for trial in trials),
        "a second prompt after the first": len(harness.rounds) > 1,
        "real text, which needs the checkpoint's tokenizer": reference.has_tokenizer,
        "a full context" if reach == room else f"positions past {reach}": reach == room,
    }
    if room > 1:
        crossed["decode steps"] = any(stop - 1 in trial.stops for trial in trials for stop in trial.stops)
    if room > 2 * chunk:
        crossed["a prompt of more than two chunks"] = any(trial.prompt > 2 * chunk for trial in trials)
    if chunk > 1:
        crossed["a last chunk that is not full"] = any(trial.prompt % chunk for trial in trials)
    if harness.shapes.slots > 1:
        crossed["unequal rows in a batch"] = any(len(rows) > 1 for rows in harness.rounds)
    if vision := facts.vision:
        grids = {grid for trial in trials for grid in trial.probe.grids}
        spans = [_image_chunks(trial, vision.image_token_id, chunk) for trial in trials if trial.probe.grids]
        fitting = {grid for grid in harness.grids if vision.tokens(grid) < room}
        if fitting:
            crossed["an image of every compiled size"] = grids >= fitting
        if any(down != across for down, across in fitting):
            crossed["an image that is not square"] = any(down != across for down, across in grids)
        if fitting and room > chunk:
            crossed["an image that spans chunks"] = any((np.diff(span) == 1).any() for span in spans)
        if fitting and room > 2 * chunk:
            apart = any((np.diff(span) > 1).any() for span in spans)
            crossed["two images with a whole chunk of text between"] = apart
    return crossed


def _image_chunks(trial: Trial, token: int, chunk: int) -> np.ndarray:
    """Return the indices of the chunks that hold image tokens."""
    return np.unique(np.flatnonzero(np.equal(trial.probe.token_ids[: trial.prompt], token)) // chunk)
