"""What inference needs of MindSpore Lite's schema, MSL2. Fields are in the order of their slots."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from .flatbuffer import Field, Fields

# In the order of their tags, from 1.
_PRIMITIVES = """
    Abs Activation ActivationGrad Adam AddFusion AdderFusion AddGrad AddN All ApplyMomentum
    ArgMaxFusion ArgMinFusion Assert Assign AssignAdd AudioSpectrogram AvgPoolFusion AvgPoolGrad
    BatchNorm BatchNormGrad BatchToSpace BatchToSpaceND BiasAdd BinaryCrossEntropy
    BinaryCrossEntropyGrad BiasAddGrad BroadcastTo Cast Ceil Clip Concat Attention
    Conv2DBackpropFilterFusion Conv2DBackpropInputFusion Conv2DFusion Conv2dTransposeFusion Cos
    ConstantOfShape Crop CustomExtractFeatures CustomNormalize CustomPredict DeConv2DGradFilter
    Depend DepthToSpace DetectionPostProcess DivFusion DivGrad Dropout DropoutGrad Elu Eltwise
    Equal EmbeddingLookupFusion ExpFusion ExpandDims FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel FftReal FftImag Flatten FlattenGrad Floor FloorDiv
    FloorMod Fill FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual
    HashtableLookup InstanceNorm LayerNormFusion LeakyRelu Less LessEqual Log LogGrad LogicalAnd
    LogicalNot LogicalOr LpNormalization LRN LshProjection LSTM L2NormalizeFusion MatMulFusion
    Maximum MaximumGrad MaxPoolFusion MaxPoolGrad SwitchLayer Mfcc Minimum MinimumGrad Mod
    MulFusion MulGrad Neg NegGrad NotEqual NonMaxSuppression OneHot OnesLike PadFusion
    PartialFusion PowerGrad PowFusion PriorBox PReLUFusion QuantDTypeCast Rank Range Reciprocal
    RealDiv ReduceFusion Reshape Resize ReverseSequence ReverseV2 Rfft ROIPooling Round Rsqrt
    ScaleFusion ScatterNd SGD Shape SigmoidCrossEntropyWithLogits
    SigmoidCrossEntropyWithLogitsGrad Sin SkipGram SliceFusion SmoothL1Loss SmoothL1LossGrad
    Softmax SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth
    SparseSoftmaxCrossEntropyWithLogits SparseToDense Split Sqrt Squeeze Square
    SquaredDifference Stack StridedSlice SubFusion SubGrad Switch TensorListFromTensor
    TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TileFusion TopKFusion
    Transpose Unique UnsortedSegmentSum Unsqueeze Unstack LSTMGrad Where ZerosLike Select
    ScatterNdUpdate GRU NonZero InvertPermutation Size RandomStandardNormal CropAndResize Erf
    StridedSliceGrad IsFinite LinSpace UniformReal AbsGrad RsqrtGrad SqrtGrad LayerNormGrad
    ResizeGrad Splice LogSoftmax Call Custom CumSum SplitWithOverlap GenOP RaggedRange GLU
    TensorArray TensorArrayRead TensorArrayWrite Affine AllGather ReduceScatter DynamicQuant
    LSTMGradData LSTMGradWeight RandomNormal NLLLoss NLLLossGrad FormatTranspose GatherD
    GroupNormFusion Log1p TensorScatterAdd SparseFillEmptyRows SparseReshape SparseSegmentSum
    ScatterElements Triu Tril AdamWeightDecay FillV2
"""
PRIMITIVES = dict(enumerate(_PRIMITIVES.split(), 1))
# Gradients, optimisers and losses.
_TRAINING_WORDS = ("Grad", "Backprop", "Adam", "Momentum", "SGD", "Entropy", "Loss")
TRAINING = frozenset(x for x in PRIMITIVES.values() if any(word in x for word in _TRAINING_WORDS))

# 31, 36 and 41 name no width.
DTYPES = dict(enumerate(["bool", "int32", "int8", "int16", "int32", "int64"], 30))
DTYPES |= enumerate(["uint32", "uint8", "uint16", "uint32", "uint64"], 36)
DTYPES |= enumerate(["float32", "float16", "float32", "float64"], 41)

NCHW, NHWC = 0, 1


class Activation(IntEnum):
    NO_ACTIVATION = 0
    RELU = 1
    SIGMOID = 2
    RELU6 = 3
    ELU = 4
    LEAKY_RELU = 5
    ABS = 6
    RELU1 = 7
    SOFTSIGN = 8
    SOFTPLUS = 9
    TANH = 10
    SELU = 11
    HSWISH = 12
    HSIGMOID = 13
    THRESHOLDRELU = 14
    LINEAR = 15
    HARD_TANH = 16
    SIGN = 17
    SWISH = 18
    GELU = 19
    FAST_GELU = 20


_BOOL, _BYTE, _INT, _LONG = map(Field, ("bool", "int8", "int32", "int64"))
_FLOAT, _TEXT = Field("float32"), Field("text")
_BYTES, _INTS, _INDICES, _LONGS, _FLOATS = (
    Field(kind, is_vector=True) for kind in ("uint8", "int32", "uint32", "int64", "float32")
)


def _tables(fields: Fields | None) -> Field:
    return Field("table", is_vector=True, fields=fields)


_QUANT_PARAM = {
    "scale": Field("float64", 1),
    "zeroPoint": _INT,
    "min": Field("float64"),
    "max": Field("float64"),
    "narrowRange": Field("bool", True),
    "numBits": Field("int32", 8),
    "inited": _BOOL,
    "varCorr": Field("float32", 1),
    "meanCorr": _FLOAT,
}
_TENSOR = {
    "nodeType": _INT,
    "dataType": _INT,
    "dims": _INTS,
    "format": _INT,
    "refCount": _INT,
    "offset": _INT,
    "data": _BYTES,
    "quantParams": _tables(_QUANT_PARAM),
    "quantClusters": _FLOATS,
    "name": _TEXT,
    "enableHuffmanCode": _BOOL,
    "weightQuantCompressType": _INT,
    "externalData": _tables(None),
}
NODE = {
    "name": _TEXT,
    "nodeType": _INT,
    "primitive": Field("table", fields={"type": Field("uint8"), "value": Field("table")}),
    "inputIndex": _INDICES,
    "outputIndex": _INDICES,
    "quantType": _INT,
}
META_GRAPH = {
    "name": _TEXT,
    "version": _TEXT,
    "fmkType": _INT,
    "inputIndex": _INDICES,
    "outputIndex": _INDICES,
    "mempoolSize": Field("uint32"),
    "nodes": _tables(None),  # counted before they are read
    "allTensors": _tables(_TENSOR),
    "subGraph": _tables(
        {"name": _TEXT}
        | dict.fromkeys(["inputIndices", "outputIndices", "nodeIndices", "tensorIndices"], _INDICES)
    ),
    "obfuscate": _BOOL,
}

_ROWS = Field("table", fields={"data": _tables({"data": _LONGS})})
_FUSED = {"activation_type": _BYTE}
_AXIS, _AXES = {"axis": _LONG}, {"axis": _LONGS}
_WINDOW = {"format": _INT, "kernel_size": _LONGS, "stride": _LONGS, "dilation": _LONGS}
_FILTERS = {"pad_list": _LONGS, "mode": _LONG, "group": _LONG}
_FILTERS |= {"in_channel": _LONG, "out_channel": _LONG, **_FUSED}
_POOL = {"kernel_size": _LONGS, "strides": _LONGS, "pad": _LONGS, "pad_mode": _BYTE}
_POOL |= {"round_mode": _BYTE, "format": _INT, "is_global": _BOOL, **_FUSED}
_CROPPED, _PADDED = ({"block_shape": _LONGS, name: _ROWS} for name in ("crops", "paddings"))
_EXTREME = {"axis": _LONG, "top_k": Field("int64", 1), "keep_dims": _BOOL, "out_max_value": _BOOL}

# A primitive that is not here has no attributes, or none that matter, or no converter.
ATTRIBUTES: Mapping[str, Fields] = {
    **dict.fromkeys(["AddFusion", "SubFusion", "MulFusion", "DivFusion"], _FUSED),
    **dict.fromkeys(["Concat", "LogSoftmax", "OneHot", "ScatterElements", "Stack"], _AXIS),
    **dict.fromkeys(["ReverseV2", "Softmax", "Squeeze", "Unsqueeze"], _AXES),
    **dict.fromkeys(["AvgPoolFusion", "MaxPoolFusion"], _POOL),
    **dict.fromkeys(["BatchToSpace", "BatchToSpaceND"], _CROPPED),
    **dict.fromkeys(["SpaceToBatch", "SpaceToBatchND"], _PADDED),
    "Activation": {
        **_FUSED,
        **dict.fromkeys(["alpha", "min_val", "max_val"], _FLOAT),
        "approximate": _BOOL,
    },
    "All": {"keep_dims": _LONG},
    "ArgMaxFusion": _EXTREME,
    "ArgMinFusion": _EXTREME | {"top_k": _LONG},
    "Assert": {"summarize": _LONG},
    "BatchNorm": {"epsilon": _FLOAT},
    "BroadcastTo": {"shape": _LONGS},
    "Clip": {"max": _FLOAT, "min": _FLOAT},
    "ConstantOfShape": {"data_type": _LONG, "value": _FLOATS},
    "Conv2DFusion": {**_WINDOW, "pad_mode": _BYTE, **_FILTERS},
    "Conv2dTransposeFusion": {
        **_WINDOW,
        "pad_mode": _BYTE,
        "pad": _LONGS,
        **_FILTERS,
        "output_paddings": _LONGS,
    },
    "Crop": {**_AXIS, "offsets": _LONGS},
    "CumSum": {"exclusive": _BOOL, "reverse": _BOOL},
    "Custom": {"type": _TEXT},
    "DepthToSpace": {"block_size": _LONG, "format": _INT, "mode": _TEXT},
    "DetectionPostProcess": {
        "format": _INT,
        "input_size": _LONG,
        "scale": _FLOATS,
        **dict.fromkeys(["nms_iou_threshold", "nms_score_threshold"], _FLOAT),
        **dict.fromkeys(["max_detections", "detections_per_class"], _LONG),
        **dict.fromkeys(["max_classes_per_detection", "num_classes"], _LONG),
        "use_regular_nms": _BOOL,
    },
    "DynamicQuant": {
        "symmetric": _BOOL,
        "dst_type": Field("int64", 32),
        "activation_channel": _BOOL,
    },
    "Eltwise": {"mode": _BYTE},
    "Elu": {"alpha": _FLOAT},
    "ExpFusion": {"base": Field("float32", -1), "scale": Field("float32", 1), "shift": _FLOAT},
    "Flatten": {"axis": Field("int64", 1)},
    "FormatTranspose": dict.fromkeys(["src_format", "dst_format"], Field("int32", NHWC)),
    "FullConnection": {"has_bias": _BOOL, "use_axis": _BOOL, **_AXIS, **_FUSED},
    "FusedBatchNorm": {"epsilon": Field("float32", 1e-4)},
    "GLU": {"axis": Field("int64", -1)},
    "GroupNormFusion": {"num_groups": _LONG, "epsilon": Field("float32", 1e-5)},
    "InstanceNorm": {"epsilon": _FLOAT},
    "L2NormalizeFusion": {**_AXES, "epsilon": _FLOAT, **_FUSED},
    "LayerNormFusion": {
        "begin_norm_axis": _LONG,
        "epsilon": Field("float32", 1e-5),
        "elementwise_affine": _BOOL,
        "begin_params_axis": _LONG,
    },
    "LeakyRelu": {"negative_slope": _FLOAT},
    "LRN": {
        "depth_radius": _LONG,
        **dict.fromkeys(["bias", "alpha", "beta"], _FLOAT),
        "norm_region": _TEXT,
    },
    "LSTM": {
        **dict.fromkeys(["bidirectional", "has_bias"], _BOOL),
        **dict.fromkeys(["input_size", "hidden_size", "num_layers", "num_directions"], _LONG),
        **dict.fromkeys(["dropout", "zoneout_cell", "zoneout_hidden"], _FLOAT),
        "proj_size": _LONG,
    },
    "MatMulFusion": {"transpose_a": _BOOL, "transpose_b": _BOOL, **_FUSED},
    "NonMaxSuppression": {"center_point_box": _LONG},
    "PadFusion": {"paddings": _ROWS, "padding_mode": _BYTE, "constant_value": _FLOAT},
    "PowFusion": {"scale": Field("float32", 1), "shift": _FLOAT},
    "QuantDTypeCast": {"src_t": _LONG, "dst_t": _LONG, **_AXIS},
    "Range": {"d_type": _LONG, "start": _LONG, "limit": _LONG, "delta": Field("int64", 1)},
    "ReduceFusion": {"keep_dims": _BOOL, "mode": _BYTE, "reduce_to_end": _BOOL, "coeff": _FLOAT},
    "Resize": {
        "format": _INT,
        "method": _BYTE,
        **dict.fromkeys(["new_height", "new_width"], _LONG),
        "preserve_aspect_ratio": _BOOL,
        "coordinate_transform_mode": _BYTE,
        "cubic_coeff": _FLOAT,
        "exclude_outside": _LONG,
        "extrapolation_value": _FLOAT,
        "nearest_mode": _BYTE,
    },
    "ScaleFusion": {**_AXIS, **_FUSED},
    "SliceFusion": {"axes": _LONGS},
    "SpaceToDepth": {"block_size": _LONG},
    "Split": {"output_num": _LONG, "size_splits": _LONGS, **_AXIS},
    "StridedSlice": {
        f"{name}_mask": _LONG for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    },
    "TileFusion": {"dims": _LONGS},
    "TopKFusion": {"sorted": Field("bool", True), **_AXIS},
    "Unstack": _AXIS,
}
