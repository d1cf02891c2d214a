"""Draws video clips, and has transformers' own processor prepare them."""

from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from transformers import AutoImageProcessor, AutoTokenizer, Qwen3VLProcessor, image_processing_backends
from transformers import video_processing_utils as video_backend
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.utils import is_torchvision_available
from transformers.video_utils import load_video


def drawn(frames, size, seed=0):
    """A white bar crosses a field of coloured squares, so that no two frames are alike."""
    squares = np.random.default_rng(seed).integers(0, 200, (size[0] // 8 + 1, size[1] // 8 + 1, 3), np.uint8)
    field = squares.repeat(8, 0).repeat(8, 1)[: size[0], : size[1]]
    for index in range(frames):
        frame = field.copy()
        frame[:, (left := index * (size[1] - 8) // frames) : left + 8] = 255
        yield frame


def write_clip(path, frames=25, size=(70, 100), fps=10, *, codec="libx264", seed=0, rotation=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, Fraction(fps))
        stream.height, stream.width = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in drawn(frames, size, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


@contextmanager
def _torchvision():
    """The three functions that the processor needs, unless the real ones are installed."""

    def resize(video, size, interpolation, antialias):
        frames = torch.nn.functional.interpolate(video[0], size, mode=interpolation, antialias=antialias)
        return frames[None].contiguous()

    functions = SimpleNamespace(
        InterpolationMode=SimpleNamespace(LANCZOS="lanczos"),
        grayscale_to_rgb=lambda video: video,
        normalize=lambda video, mean, std, inplace: (video - mean[:, None, None]) / std[:, None, None],
        resize=resize,
    )
    with pytest.MonkeyPatch.context() as patch:
        if not is_torchvision_available():
            patch.setattr(Qwen3VLProcessor, "check_argument_for_proper_class", lambda *_: None)
            for module in (image_processing_backends, video_backend):
                patch.setattr(module, "tvF", functions, raising=False)
            modes = {3: "bicubic"}
            patch.setattr(image_processing_backends, "pil_torch_interpolation_mapping", modes, raising=False)
        yield


def processed(folder, content, **video_settings):
    """Return the model's inputs for a user's message with these parts, whose videos are paths."""
    with _torchvision():
        videos = Qwen3VLVideoProcessor.from_pretrained(folder, **video_settings)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        processor = Qwen3VLProcessor(
            AutoImageProcessor.from_pretrained(folder, backend="pil"), tokenizer, videos
        )
        messages = [{"role": "user", "content": content}]
        clips = [
            load_video(str(part["video"]), backend="pyav", sample_indices_fn=videos.sample_frames)
            for part in content
            if "video" in part
        ]
        return processor(
            text=tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
            images=[part["image"] for part in content if "image" in part] or None,
            videos=[frames for frames, _ in clips],
            video_metadata=[metadata for _, metadata in clips],
            do_sample_frames=False,
            return_tensors="pt",
        )
