"""Lists the operators that the compiler takes (SDK 1.21), and the inputs that must be constant."""

FP16_MAX, BF16_MAX = 65504, (2 - 2**-7) * 2**127

STANDARD = frozenset(
    """
    Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Constant
    ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal
    Erf Exp Expand Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual GroupNormalization HardSigmoid Identity If InstanceNormalization IsInf IsNaN LRN
    LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization MatMul
    MatMulInteger MatMulNBits Max MaxPool Mean Min Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu
    Pad Pow QLinearMatMul QuantizeLinear RNN Range ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Relu Reshape Resize RoiAlign Round ScatterElements ScatterND SequenceAt SequenceConstruct Shape
    Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose
    Trilu Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
)

KNOWN = frozenset(
    """
    Add ArgMax Cast Concat Constant ConstantOfShape Conv CumSum Div Einsum Equal Exp Expand Flatten Gather
    GatherElements GatherND Greater GreaterOrEqual Identity Less MatMul MatMulNBits Mod Mul Neg Not Pad
    Pow Range Reciprocal ReduceMax ReduceMean Reshape ScatterND Shape Sigmoid Slice Softmax Softplus Sqrt
    Squeeze Sub Tile TopK Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)
"""QEfficient's language graphs of Llama and Qwen use these operators, so they are known to compile."""
KNOWN_RANK = 4
ACTIVATIONS = frozenset({"Erf", "Relu", "Tanh"})
"""A checkpoint of any family may name an activation that needs one of these."""

CONTRIB = "com.microsoft"
"""MatMulNBits is of this domain, and every other listed operator of the default one."""
CLOUD, NORMS = "com.qualcomm.cloud", "com.qti.aisw.onnx"
CUSTOM = {
    (NORMS, "CustomRMSNorm"): 2,
    (CLOUD, "CtxScatter"): 3,
    (CLOUD, "CtxGather"): 3,
    (CLOUD, "CtxScatterCB"): 4,
    (CLOUD, "CtxGatherCB"): 4,
    (CLOUD, "CtxScatter3DInt"): 3,
    (CLOUD, "CtxScatterCB3D"): 4,
    (CLOUD, "CtxGatherCB3D"): 3,
    (CLOUD, "CtxGatherBlockedKV"): 2,
    (CLOUD, "CtxGatherBlockedKVCB"): 3,
}
"""The compiler knows these functions by name. Each takes that number of inputs."""

CONSTANT_INPUTS: dict[str, dict[int, str]] = {
    "ConstantOfShape": {0: "shape"},
    "CumSum": {1: "axis"},
    "Expand": {1: "shape"},
    "If": {0: "condition"},
    "Loop": {0: "trip count", 1: "condition"},
    "NonZero": {0: "input"},
    "OneHot": {1: "depth"},
    "Pad": {1: "amounts", 3: "axes"},
    "Range": {0: "start", 1: "limit", 2: "step"},
    "Reshape": {1: "shape"},
    "Resize": {2: "scales", 3: "sizes"},
    "Slice": {1: "starts", 2: "ends", 3: "axes", 4: "steps"},
    "Split": {1: "sizes"},
    "Squeeze": {1: "axes"},
    "Tile": {1: "repeats"},
    "TopK": {1: "k"},
    "Unsqueeze": {1: "axes"},
    **{name: {1: "axes"} for name in STANDARD if name.startswith("Reduce")},
}
"""These inputs decide a shape or a branch, so they must be known at compile time."""

NOT_FROM_ARGUMENTS = {"Range": 1, "Expand": 1}
"""A function that is not inlined must not get these inputs from its caller."""
