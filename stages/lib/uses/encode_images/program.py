"""Runs a vision tower alone."""

from dataclasses import dataclass
from threading import Lock

import numpy as np

from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import Bundle
from stages.lib.runtime.spans import Features, Grid, join_features
from stages.lib.runtime.vision.images import ImageSource
from stages.lib.runtime.vision.pictures import PictureReader, tower_runs
from stages.lib.runtime.vision.tower import encode_image, fixed_grids, max_patches
from stages.lib.uses.protocol import OpenSession
from stages.progress import Progress


@dataclass(frozen=True, eq=False)
class EncodedImage:
    features: Features
    """`vision_embeds` is [tokens, hidden], and any `deepstack_features` are [layers, tokens, hidden]."""
    grid: Grid
    """The patches down and across, of the image or of each of its tiles."""
    note: str | None
    """This says that the image was resized to suit the program, if it was."""


class ImageEncoder(BaseProgram):
    def __init__(self, bundle: Bundle, open_session: OpenSession, progress: Progress | None = None) -> None:
        super().__init__(bundle, open_session, progress)
        self._spec, self._running = bundle.main_spec, Lock()
        self._session = self.open_part(self._spec)
        self._pictures = PictureReader(
            bundle.model, self.facts, fixed_grids(self._spec), self._files.opening, max_patches(self._session)
        )

    def encode(self, image: ImageSource) -> EncodedImage:
        """Prepare an image as the checkpoint's processor does, and return the tower's features of it."""
        picture = self._pictures.open(image)
        features = join_features([self.run(pixels, grid) for pixels, grid in tower_runs([picture])])
        return EncodedImage(features, picture.grid, picture.note)

    def run(self, pixel_values: np.ndarray, grid: Grid) -> Features:
        """Return the features of one image or tile that has been prepared."""
        with self._running:
            return encode_image(self._session, self._spec, pixel_values, grid)
