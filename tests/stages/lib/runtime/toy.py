"""A program whose logits are a checksum of everything that its row has been fed, in order."""

import zlib

import numpy as np

from stages.compile.specializations import specializations
from stages.lib.ir.interface import Interface, Port
from stages.lib.ir.program_spec import ProgramSpec, Shapes
from stages.lib.models.facts import VisionFacts
from stages.lib.runtime.decoder import Decoder
from stages.lib.targets.compile_options import CompileOptions

VOCABULARY, HIDDEN, CTX_LEN, CHUNK = 50, 3, 48, 4
VISION = VisionFacts(16, 2, 2, deepstack_layers=2, image_token_id=49, start_token_id=47, end_token_id=48)
LAYOUTS = [
    {"target": target, "split": split, **shapes}
    for target in ("cpu", "ai100")
    for split in (False, True)
    for shapes in ({}, {"batch_size": 3}, {"full_batch_size": 2})
]


def describe(layout):
    return ",".join(f"{key}={value}" for key, value in layout.items())


def checksum(records):
    return np.random.default_rng(zlib.crc32(np.asarray(records, np.float32).tobytes())).normal(
        size=VOCABULARY
    )


def logits_alone(token_ids, rope=None, features=None):
    """What the program gives after these tokens, fed by no chunks and in no batch."""
    records = np.zeros((len(token_ids), 6))
    records[:, 0] = token_ids
    if rope is not None:
        records[:, 1:4] = np.transpose(rope)
    if features:
        places = np.flatnonzero(records[:, 0] == VISION.image_token_id)[: len(features["vision_embeds"])]
        records[places, 4] = features["vision_embeds"][: len(places)].sum(-1)
        records[places, 5] = features["deepstack_features"][-1, : len(places)].sum(-1)
    return checksum(records)


class ToySession:
    runner = "a toy"

    def __init__(self, spec):
        self.spec, self.fed = spec, {"past_key.0"}
        self.state = np.full((spec.shapes.full_batch_size or spec.shapes.batch_size, CTX_LEN, 6), np.nan)

    def run(self, feeds, *, give_state=False):
        self._check(feeds)
        self.state = feeds.get("past_key.0", self.state).copy()
        ids = feeds["input_ids"]
        positions = feeds["position_ids"].reshape(-1, *ids.shape)
        records = np.zeros((*ids.shape, 6))
        records[..., 0] = ids
        if len(positions) == 4:
            records[..., 1:4] = np.moveaxis(positions[1:], 0, -1)
            if (first := feeds["image_idx"].item()) >= 0:
                is_image = ids == VISION.image_token_id
                rows = slice(first, first + is_image.sum())
                records[is_image, 4] = feeds["vision_embeds"].reshape(-1, HIDDEN)[rows].sum(-1)
                records[is_image, 5] = feeds["deepstack_features"][-1].reshape(-1, HIDDEN)[rows].sum(-1)
        slots = feeds["batch_index"][:, 0] if self.spec.shapes.full_batch_size else range(len(ids))
        logits = []
        for slot, places, row in zip(slots, positions[0], records, strict=True):
            self.state[slot, places] = row
            logits.append([checksum(self.state[slot, : places.max() + 1])])
        return {"logits": np.array(logits)} | ({"past_key.0": self.state} if give_state else {})

    def _check(self, feeds):
        ports = {port.name: port for port in self.spec.interface.inputs}
        assert feeds.keys() <= ports.keys() | ({"batch_index"} if self.spec.shapes.full_batch_size else set())
        self.fed |= feeds.keys()
        assert self.fed >= ports.keys()
        if self.spec.target == "ai100":
            assert any(
                all(feeds[name].shape == ports[name].sized(symbols) for name in feeds.keys() & ports.keys())
                for symbols in self.spec.specializations
            )


def toy_decoder(target="ai100", split=False, batch_size=1, full_batch_size=None, vision=False):
    rows = ("batch_size", "seq_len")
    features = ("vision_batch_size", "vision_size", HIDDEN)
    inputs = [
        Port("input_ids", "int64", rows),
        Port("position_ids", "int64", (4, *rows) if vision else rows),
        Port(
            "past_key.0",
            "float32",
            ("full_batch_size" if full_batch_size else "batch_size", "ctx_len", 6),
            "full",
        ),
    ]
    if vision:
        inputs += [
            Port("vision_embeds", "float32", features),
            Port("deepstack_features", "float32", ("num_feature_layers", *features)),
            Port("image_idx", "int64", (1, 1)),
        ]
    interface = Interface(tuple(inputs), (), VISION if vision else None, 0, 0)
    shapes = Shapes(batch_size, CHUNK, CTX_LEN, full_batch_size)

    def session(part):
        options = CompileOptions(target, part, "fp32", None, shapes, ((64, 96),))
        return ToySession(
            ProgramSpec(target, part, "fp32", shapes, specializations(options, interface), interface, "")
        )

    sessions = [session(part) for part in (("prefill", "decode") if split else ("lang",))]
    return Decoder(sessions[0].spec, sessions[0], sessions[-1])
