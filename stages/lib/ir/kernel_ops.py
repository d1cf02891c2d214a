"""Declares the kernel ops: the operations that transform leaves in a graph, and that a dialect lowers.

A chunk of tokens is padded on the right with position -1, and padding changes no state.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class KernelOp:
    """States the contract between a kernel op's nodes and the functions that lower them.

    Such a function takes a scope, then the inputs by position, then the attributes by keyword.
    """

    meaning: str
    inputs: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    optional_inputs: tuple[str, ...] = ()
    optional_attributes: tuple[str, ...] = ()
    outputs: int = 1

    def __str__(self) -> str:
        inputs = [*self.inputs, *(f"[{name}]" for name in self.optional_inputs)]
        attributes = [*self.attributes, *(f"[{name}]" for name in self.optional_attributes)]
        return f"({', '.join(['scope', *inputs, *['*'] * bool(attributes), *attributes])})"

    def fits_node(self, node: ir.Node) -> bool:
        required, optional = set(self.attributes), set(self.optional_attributes)
        return (
            0 <= len(node.inputs) - len(self.inputs) <= len(self.optional_inputs)
            and required <= node.attributes.keys() <= required | optional
            and len(node.outputs) == self.outputs
        )

    def fits_lowering(self, lowering: Callable[..., object]) -> bool:
        """Say whether the function can be called both with and without all that is optional."""
        signature = inspect.signature(lowering)
        try:
            signature.bind("scope", *self.inputs, **dict.fromkeys(self.attributes))
            every_attribute = dict.fromkeys(self.attributes + self.optional_attributes)
            signature.bind("scope", *self.inputs, *self.optional_inputs, **every_attribute)
        except TypeError:
            return False
        return True


_ATTENTION = ("heads", "kv_heads", "key_width", "value_width", "scale", "softcap", "window")
KERNEL_OPS = {
    "Angles": KernelOp(
        "Gives the rotary cos and sin [batch, seq, width] of positions [axes, batch, seq], times `scale`. "
        "Column i turns at `frequencies[i]` along `axes[i]`. The model's context is `positions`, or 0.",
        ("position_ids",),
        ("frequencies", "axes", "scale", "positions"),
        outputs=2,
    ),
    "Attention": KernelOp(
        "Adds a chunk's keys and values to the layer's state, and attends causally to that state. Tensors "
        "are [batch, seq, heads * width]. A `softcap` or `window` of 0 means none.",
        ("query", "key", "value"),
        _ATTENTION,
        optional_inputs=("sinks",),
    ),
    "ByLength": KernelOp(
        "Gives `long` [batch, seq, width] in rows whose whole sequence has more than `length` tokens, and "
        "`short` in the others.",
        ("short", "long"),
        ("length",),
    ),
    "CausalConv": KernelOp(
        "Convolves each channel of [batch, seq, channels] over the tokens so far, and applies SiLU unless "
        "`silu` is 0. Its state holds the channels in `groups`.",
        ("x", "weight"),
        ("groups",),
        optional_attributes=("silu",),
    ),
    "ChunkedAttention": KernelOp(
        "Does as Attention does, but cuts the sequence into fixed spans of `window` tokens. A token attends "
        "only within its own span.",
        ("query", "key", "value"),
        _ATTENTION,
        optional_inputs=("sinks",),
    ),
    "CountTokens": KernelOp(
        "Takes `marks` [batch, seq] of 0 or 1, and gives their running sum within each whole text.",
        ("marks",),
    ),
    "DeltaRule": KernelOp(
        "Applies the gated delta rule to the layer's recurrent state, and gives what each token reads as "
        "[batch, seq, value_heads, value_width].",
        ("qkv", "log_decay", "strength"),
        ("key_heads", "value_heads", "key_width", "value_width"),
    ),
    "DropCandidates": KernelOp(
        "Takes each token's scores [batch, seq, candidates] for what IndexKeys gave, and gives whether it "
        "drops each candidate. Of those that end at or before the token, it drops all but the best `k`.",
        ("scores",),
        ("k", "group"),
    ),
    "Embedding": KernelOp("Looks up the rows of a weight.", ("ids", "table")),
    "Experts": KernelOp(
        "Sums the `k` chosen gated MLPs of each token of [tokens, hidden] by their routing weights. An MLP "
        "computes down(gate * sigmoid(alpha * gate) * (up + beta)), clipped at `limit` unless that is 0.",
        ("x", "chosen", "routing_weights", "gate_up", "down"),
        ("k", "interleaved", "alpha", "beta", "limit"),
        optional_inputs=("gate_up_bias", "down_bias"),
    ),
    "Gelu": KernelOp("Applies GELU, or with `tanh` its approximation.", ("x",), ("tanh",)),
    "ImageRows": KernelOp(
        "Gives which tokens are the image `token`, the row of features for each, and the next unused row.",
        ("ids", "first_row"),
        ("token",),
        outputs=3,
    ),
    "IndexKeys": KernelOp(
        "Adds an indexer's keys [batch, seq, width] to the layer's state, and gives [batch, candidates, "
        "width]. A candidate is a run of `group` tokens from a multiple of that, and has its last one's key.",
        ("keys",),
        ("width", "group"),
    ),
    "LastToken": KernelOp("Gives each row's last real token, as [batch, 1, hidden].", ("hidden",)),
    "Linear": KernelOp(
        "Multiplies by a weight of shape [out, in].", ("x", "matrix"), optional_inputs=("bias",)
    ),
    "LinearAttention": KernelOp(
        "For each token, decays the layer's recurrent state, adds the product of key and value to it, and "
        "reads it with the query. Tensors are [batch, seq, heads * width], and the decay has a width of 1.",
        ("query", "key", "value", "log_decay"),
        ("key_heads", "value_heads", "key_width", "value_width"),
    ),
    "LookaheadAttention": KernelOp(
        "Does as Attention does, but a token also attends to as many later ones of its chunk as the graph's "
        "input `lookahead` says. A window hides only earlier tokens.",
        ("query", "key", "value"),
        _ATTENTION,
    ),
    "LookBack": KernelOp(
        "Gives what `x` [batch, seq, width] was at each of the `distances` before each token, or 0 before "
        "the first, as [batch, seq, distances, width]. It keeps the recurrent `state` of that name.",
        ("x",),
        ("state", "distances", "width"),
    ),
    "NGramRows": KernelOp(
        "Gives [batch, seq, heads] rows of the heads' tables, which have `sizes` and lie end to end. Head h "
        "multiplies the latest `orders[h]` ids by `multipliers`, and takes their exclusive or modulo its "
        "size. An id that lies before the sequence, or before an earlier `separator`, counts as that.",
        ("ids",),
        ("multipliers", "orders", "sizes", "separator"),
    ),
    "PatchAttention": KernelOp(
        "Lets every patch of [patches, heads, width] attend to every other, giving [patches, heads * width].",
        ("query", "key", "value"),
        ("heads", "scale"),
    ),
    "PatchNeighbours": KernelOp(
        "Gives each patch its four neighbours in a table of `side` by `side` positions, and their weights in "
        "a bilinear interpolation. Patches are ordered for merging `merge` by `merge`.",
        ("grid",),
        ("merge", "side"),
        outputs=2,
    ),
    "PatchPositions": KernelOp(
        "Gives each patch's row and column. Patches are ordered for merging `merge` by `merge`.",
        ("grid",),
        ("merge",),
    ),
    "PlainExperts": KernelOp(
        "Does as Experts does, for MLPs with no gate that compute down(relu(up) ** 2).",
        ("x", "chosen", "routing_weights", "up", "down"),
        ("k",),
    ),
    "Pool": KernelOp(
        "Gives [texts, width] from `hidden` [batch, seq, width], of the tokens whose `weights` are above "
        "0. `mode` is their `first`, `last`, `max` or weighted `mean`, or `root`: their sum over the root of "
        "their number. Only `mean` takes weights above 1.",
        ("hidden", "weights"),
        ("mode",),
    ),
    "Positions": KernelOp("Gives each token's position as [batch, seq], with 0 for padding.", ()),
    "RmsNorm": KernelOp(
        "Divides by the root mean square of the last axis, and multiplies by a weight.",
        ("x", "weight"),
        ("epsilon",),
    ),
    "Rotate": KernelOp(
        "Applies the rotary embedding to the first `turned` columns of each head, or to all of them.",
        ("x", "cos", "sin"),
        ("heads", "width"),
        optional_attributes=("turned",),
    ),
    "SparseAttention": KernelOp(
        "Does as Attention does with no window, but not to the candidates that DropCandidates `dropped`.",
        ("dropped", "query", "key", "value"),
        (*_ATTENTION, "group"),
        optional_inputs=("sinks",),
    ),
    "Sum": KernelOp("Sums a tensor of that `rank` over `axes`.", ("x",), ("rank", "axes", "keepdims")),
    "TextAttention": KernelOp(
        "Lets each token attend to those of its text that `is_real` [batch, seq] marks, and keeps no state. "
        "If `causal` it sees no later token, and with a `window` only nearer ones. Tensors are [batch, seq, "
        "heads * width]. A score gets `bias` [heads, 2 * reach + 1] at reach + query's place - key's place.",
        ("query", "key", "value", "is_real"),
        ("heads", "kv_heads", "scale", "window", "causal"),
        optional_inputs=("bias",),
        optional_attributes=("reach",),
    ),
    "WindowAttention": KernelOp(
        "Is PatchAttention within each square of `side` by `side` patches of the input `image_grid_thw`.",
        ("query", "key", "value"),
        ("heads", "scale", "merge", "side"),
    ),
}


def dialect_faults(lowerings: Mapping[str, Callable[..., object]], *, has_fusions: bool) -> Iterator[str]:
    """Describe each way in which a dialect's lowerings break the schema.

    A dialect may have further lowerings only for the ops that its own fusions make.
    """
    for name, op in KERNEL_OPS.items():
        if name not in lowerings:
            yield f"It has no lowering for {name}."
        elif not op.fits_lowering(lowerings[name]):
            yield f"Its lowering for {name} must take {op}."
    if not has_fusions:
        for name in sorted(lowerings.keys() - KERNEL_OPS.keys()):
            yield f"It has a lowering for {name}, which is no kernel op."


def node_fault(node: ir.Node) -> str | None:
    """Describe how a kernel op's node breaks the schema, if it does."""
    if (op := KERNEL_OPS.get(node.op_type)) is None:
        return f"{node.op_type} is no kernel op."
    if op.fits_node(node):
        return None
    return (
        f"{node.op_type} takes {op} and has {op.outputs} outputs, but {node.name} has {len(node.inputs)} "
        f"inputs, {len(node.outputs)} outputs and the attributes {sorted(node.attributes)}."
    )
