"""Swaps in the operators that mix tokens and keep state. Each skips padding, and gives it zeros.

    Attention(query, key, value, keys, values, last positions, real counts, sinks, cos, sin)
    Convolution(x, weight, state, starts afresh, newest columns)
    DeltaRule(qkv, log decay, strength, state, starts afresh, is real)

Attention rotates the first `turned` columns of each head, and finds its query, key and value at an offset in
their tensors' rows. The other two lay their states out in their own way, as a session is free to.
"""

from stages.lib.targets.cpu.kernels.body import Body, Bound, attributes, inputs, own_node
from stages.lib.targets.cpu.native import CLEAR_PADDING

FLOAT16_ATTENTION, CACHES = "Float16Attention", slice(3, 5)
_MOST_TAPS = 8
_ATTENTION_SETTINGS = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"}
_ROTATION = (
    "RotaryEmbedding as rotated",
    "x",
    "token numbers",
    ("Flatten", ("Slice", "cos")),
    ("Flatten", ("Slice", "sin")),
)
_HISTORY = (
    "Concat as history",
    ("Reshape", ("Where", "starts afresh", "zero", "state")),
    ("Transpose", "x"),
)
_CONVOLUTION = "Conv as mixed", ("Slice", _HISTORY), "weight"
_DELTA_RULE = (
    *("GatedDeltaNet", "qkv", "none", "none", "none"),
    ("Where", "is real", "log decay"),
    ("Where", "is real", "strength"),
    ("Where", "starts afresh", "zero", "state"),
)


def swap_mixers(body: Body, *, fp16_cache: bool) -> None:
    _swap_attention(body, FLOAT16_ATTENTION if fp16_cache else "Attention")
    _swap_convolutions(body)
    for node, bound in body.find(_DELTA_RULE):
        if not bound["none"] and attributes(node) == {"qk_l2_norm": 1}:
            names = "qkv", "log decay", "strength", "state", "starts afresh", "is real"
            body.replace(node, own_node("DeltaRule", map(bound.__getitem__, names), node.output))


def _swap_attention(body: Body, op_type: str) -> None:
    for node in body.each("GroupQueryAttention"):
        given, stock = inputs(node, 17), attributes(node)
        if any((*given[7:11], *given[12:16])) or not given[16] or stock.keys() != _ATTENTION_SETTINGS:
            continue  # It has a mask, or the like.
        chunk = dict(zip(("query", "key", "value"), given, strict=False))
        settings = {
            "heads": stock["num_heads"],
            "kv_heads": stock["kv_num_heads"],
            "scale": stock["scale"],
            "softcap": stock["softcap"],
            "window": max(stock["local_window_size"], 0),
        }
        query, key = (body.match(_ROTATION, chunk[name]) for name in ("query", "key"))
        tables = ["", ""]
        if query and key and _rotation(body, query) == _rotation(body, key):
            chunk |= {"query": query["x"], "key": key["x"]}
            *tables, settings["turned"] = _rotation(body, query)
        for name, value in chunk.items():
            chunk[name], settings[f"{name}_offset"] = _before_split(body, value)
        outputs, (reader, *others) = list(node.output), body.readers(node.output[0])
        if reader.name == CLEAR_PADDING and not others:
            outputs[0] = reader.output[0]
        state = [*given[3:6], given[16], given[11]]
        body.replace(node, own_node(op_type, [*chunk.values(), *state, *tables], outputs, **settings))


def _rotation(body: Body, bound: Bound) -> tuple[str, str, int]:
    return bound["cos"], bound["sin"], attributes(body[bound["rotated"]])["rotary_embedding_dim"]


def _before_split(body: Body, value: str) -> tuple[str, int]:
    """Return the tensor in whose rows a value lies, and its offset there."""
    split = body.producer(value, "Split")
    if split is None or attributes(split)["axis"] != -1 or (sizes := body.constant(split.input[1])) is None:
        return value, 0
    return split.input[0], int(sizes[: list(split.output).index(value)].sum())


def _swap_convolutions(body: Body) -> None:
    with_silu = "Mul", _CONVOLUTION, ("Sigmoid", "mixed")
    for silu, result in enumerate((_CONVOLUTION, with_silu)):
        for node, bound in body.find(("Transpose", result)):
            stock = attributes(body[bound["mixed"]])
            if stock.keys() != {"group", "kernel_shape"} or stock["kernel_shape"][0] > _MOST_TAPS:
                continue
            for keep, kept in body.find(("Reshape", ("GatherElements", "history", "newest"))):
                if kept["history"] == bound["history"]:
                    given = [
                        *(bound[name] for name in ("x", "weight", "state", "starts afresh")),
                        kept["newest"],
                    ]
                    outputs = node.output[0], keep.output[0]
                    body.replace(node, own_node("Convolution", given, outputs, silu=silu))
