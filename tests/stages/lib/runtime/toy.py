"""A program whose logits are a checksum of everything that its row has been fed, in order."""

import zlib

import numpy as np

from stages.lib.ir.interface import Interface, Port
from stages.lib.ir.paging import LOGIT_TOKENS, PENDING, SLOTS, SPANS, Pool, SpanRow
from stages.lib.ir.program_spec import ProgramSpec, Shapes
from stages.lib.models.facts import VisionFacts
from stages.lib.runtime.sequences import Sequences
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.specializations import specializations
from tests.support.parts import PARTS

VOCABULARY, HIDDEN, CTX_LEN, CHUNK, WINDOW, PAGE = 50, 3, 48, 4, 5, 4
STATES = {"past_key.0": "full", "past_key.1": "window", "recurrent_state.2": "recurrent"}
VISION = VisionFacts(16, 2, 2, deepstack_layers=2, image_token_id=49, start_token_id=47, end_token_id=48)
LAYOUTS = [
    {"target": target, "split": split, **shapes}
    for target in ("cpu", "ai100")
    for split in (False, True)
    for shapes in ({}, {"batch_size": 3}, {"full_batch_size": 2})
] + [{"target": "paged"}, {"target": "paged", "full_batch_size": 3}]
LAYOUTS.append({"target": "ai100", "full_batch_size": 2, "kv_cache_batch_size": 5})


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
        image_tokens = np.flatnonzero(records[:, 0] == VISION.image_token_id)[
            : len(features["vision_embeds"])
        ]
        records[image_tokens, 4] = features["vision_embeds"][: len(image_tokens)].sum(-1)
        records[image_tokens, 5] = features["deepstack_features"][-1, : len(image_tokens)].sum(-1)
    return checksum(records)


def _records(feeds):
    """Return all that is fed for each token."""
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
    return records


class ToySession:
    """It has one state of each kind that its spec lists, and starts with rubbish in them."""

    runner = "a toy"

    def __init__(self, spec):
        self.spec, self.fed, self.runs = spec, set(STATES), 0
        self.state_on_host = spec.target == "cpu"
        self.shapes = []
        """The rows and columns of each run."""
        self.states = {
            port.name: np.empty((spec.shapes.slots, *port.shape[1:])) for port in spec.interface.states
        }
        self.forget_state()

    def run(self, feeds, *, fetch_state=False):
        self._check(feeds)
        self.runs += 1
        ids = feeds["input_ids"]
        self.shapes.append(ids.shape)
        positions = feeds["position_ids"].reshape(-1, *ids.shape)
        records = _records(feeds)
        slots = feeds["batch_index"][:, 0] if "batch_index" in feeds else range(self.spec.shapes.slots)
        logits = np.full((len(ids), feeds.get("num_logits", 1), VOCABULARY), np.nan)
        for slot, own, row, kept in zip(slots, positions[0], records, logits, strict=True):
            for position, record in zip(own[own >= 0], row, strict=False):
                kept[:] = [*kept[1:], checksum(self._remember(slot, position, record))]
        return {"logits": logits}

    def _remember(self, slot, position, record):
        """Add a token to each state, and return the sequence, on which all the states must agree."""
        full, window, recurrent = (
            self.states[name][slot, 0] if name in self.states else None for name in STATES
        )
        if recurrent is not None:
            # Newest first, so that each token moves all the others.
            recurrent[:] = np.roll(recurrent, 1, axis=0) if position else np.nan
            recurrent[0] = record
            sequence = recurrent[position::-1]
        if full is not None:
            full[position] = record
            assert recurrent is None or np.array_equal(sequence, full[: position + 1])
            sequence = full[: position + 1]
        if window is not None:
            window[position % WINDOW] = record
            latest = np.arange(max(0, position + 1 - WINDOW), position + 1)
            assert np.array_equal(window[latest % WINDOW], sequence[latest])
        return sequence

    def read_state(self, names):
        """As on a card, these are copies that cannot be written to."""
        states = {name: self.states[name].copy() for name in names}
        for state in states.values():
            state.flags.writeable = False
        return states

    def write_state(self, states):
        self.states |= {name: state.copy() for name, state in states.items()}

    def close(self):
        self.states = None

    def forget_state(self):
        for state in self.states.values():
            state.fill(np.nan)

    def _check(self, feeds):
        ports = {port.name: port for port in self.spec.interface.inputs}
        names_slots = self.spec.shapes.full_batch_size or self.spec.target == "cpu"
        assert feeds.keys() <= ports.keys() | ({"batch_index", SLOTS} if names_slots else set())
        if self.spec.target == "cpu" and "batch_index" in feeds:
            assert (np.diff(feeds["batch_index"][:, 0]) == 1).all()
        self.fed |= feeds.keys()
        assert self.fed >= ports.keys()
        if self.spec.target == "ai100":
            assert any(
                all(feeds[name].shape == ports[name].sized(symbols) for name in feeds.keys() & ports.keys())
                for symbols in self.spec.specializations
            )


class PagedToySession:
    """It keeps the same records in pools that the runtime owns, which must all agree on a sequence."""

    runner = "a paged toy"

    def __init__(self, kinds):
        names = {"full": ["pages.0"], "window": [f"pages.{WINDOW}"], "recurrent": ["states", PENDING]}
        self.pools = tuple(Pool(name, "float32", 1024) for kind in kinds for name in names[kind])
        self.runs, self.shapes = 0, []
        """The number of tokens in each span of each run."""

    def run(self, feeds):
        self.runs += 1
        self.shapes.append(tuple(feeds[SPANS][:, 1].tolist()))
        records, positions = _records(feeds)[0], feeds["position_ids"].reshape(-1, feeds["input_ids"].size)[0]
        logits = []
        for index, span in enumerate(SpanRow(*row) for row in feeds[SPANS]):
            own = slice(span.first, span.first + span.count)
            assert positions[own].tolist() == list(range(span.position, span.position + span.count))
            found = [self._remember(feeds, pool, index, span, records[own]) for pool in self.pools]
            sequence = max(found, key=len)
            assert all(np.array_equal(each, sequence[len(sequence) - len(each) :]) for each in found)
            logits += [checksum(sequence[: position + 1]) for position in positions[own]]
        return {"logits": np.array(logits)[None, feeds[LOGIT_TOKENS]]}

    def _remember(self, feeds, pool, index, span, records):
        """Add a span to a pool, and return all the tokens that the pool lets it read."""
        if pool.name == PENDING:
            return records
        memory, stop = feeds[pool.name][:, :1020].reshape(-1, 170, 6), span.position + span.count
        if pool.kind == "recurrent":
            # Newest first, so that each token moves all the others.
            state, pending = memory[span.state], feeds[PENDING][span.state, :48].reshape(8, 6)
            earlier = state[: span.position - span.replayed][::-1]
            sequence = np.concatenate([earlier, pending[: span.replayed], records])
            final = stop - span.tentative
            state[:final], pending[: span.tentative] = sequence[:final][::-1], sequence[final:]
            return sequence
        at = np.arange(max(span.position + 1 - pool.window, 0) if pool.window else 0, stop)
        pages = feeds[pool.table][index, at // PAGE]
        assert (pages >= 0).all()
        memory[pages[-span.count :], at[-span.count :] % PAGE] = records
        return memory[pages, at % PAGE]


def toy_spec(
    target,
    part="lang",
    batch_size=1,
    full_batch_size=None,
    vision=False,
    kinds=("full",),
    chunk=CHUNK,
    ctx_len=CTX_LEN,
    kv_cache_batch_size=None,
):
    rows = ("batch_size", "seq_len")
    features = ("vision_batch_size", "vision_size", HIDDEN)
    inputs = [
        Port("input_ids", "int64", rows),
        Port("position_ids", "int64", (4, *rows) if vision else rows),
    ]
    for name, kind in STATES.items():
        if kind in kinds:
            inputs.append(
                Port(name, "float64", ("slots", 1, WINDOW if kind == "window" else CTX_LEN, 6), kind)
            )
    if target == "cpu":
        inputs.append(Port("num_logits", "int64", ()))
    if vision:
        inputs += [
            Port("vision_embeds", "float32", features),
            Port("deepstack_features", "float32", ("num_feature_layers", *features)),
            Port("image_idx", "int64", (1, 1)),
        ]
    interface = Interface(tuple(inputs), (), VISION if vision else None, 0, 0)
    shapes = Shapes(batch_size, chunk, ctx_len, full_batch_size, kv_cache_batch_size)
    options = CompileOptions(target, PARTS[part], "fp32", None, shapes, ((64, 96),))
    variants = specializations(options, interface)
    return ProgramSpec(target, options.part, "fp32", shapes, variants, interface, "", target == "ai100")


def toy_sequences(target="ai100", split=False, budget=None, **spec):
    """The target `paged` needs the fixture `small_pages`. The result's `session` is the one that prefills."""
    if target == "paged":
        specs, sessions = [toy_spec("cpu", **spec)], [PagedToySession(spec.get("kinds", ("full",)))]
    else:
        specs = [toy_spec(target, part, **spec) for part in (("prefill", "decode") if split else ("lang",))]
        sessions = list(map(ToySession, specs))
    sequences = Sequences(specs[0], sessions[0], sessions[-1], budget or 1 << 24)
    sequences.session = sessions[0]
    return sequences
