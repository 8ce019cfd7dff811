"""Restates a Q/DQ graph, written for TensorRT, in ONNX Runtime's integer operators.

The integers are the Q/DQ graph's own, and no rounding step is added. So a CPU shows what the plan
will compute. A layer that feeds a Q becomes a QLinearConv. One whose result stays in float, before
a SiLU or a residual Add or as an output, becomes an integer matrix product. Concat and the like
work on the bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import ModelProto, NodeProto, TensorProto, helper

from edgedet.graph.edit import GraphEditor, attributes
from edgedet.graph.half import to_float32
from edgedet.graph.patterns import never_negative, selected_inputs
from edgedet.graph.writer import GraphWriter
from edgedet.onnx_setup import load_onnxruntime

_MICROSOFT = "com.microsoft"
_SIGNED_ZERO = 128  # The zero point at which uint8 holds int8's values.
_LARGEST_BIAS = 2**30  # Leaves half of int32's range for the sum of the products.
_CHANNEL_STEP = 4  # The fast convolution kernels need a multiple of this many input channels.
_FEWEST_CHANNELS = 16  # With fewer, gathering patches takes longer than a float convolution.
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def for_cpu(model: ModelProto) -> ModelProto:
    """Return a copy of a Q/DQ graph in uint8, int8 and FP32."""
    return _IntegerConverter(to_float32(model)).convert()


@dataclass(frozen=True)
class _Encoding:
    """How a uint8 tensor stands for numbers: as (value - zero) * scale."""

    scale: np.ndarray
    zero: int  # `_SIGNED_ZERO`, or 0 for a tensor that is never negative.


@dataclass(frozen=True, kw_only=True)
class _IntegerLayer:
    """A Conv or Gemm whose input and weights both come from DQ nodes."""

    node: NodeProto
    input: str  # The uint8 tensor.
    encoding: _Encoding  # Of the input.
    weight: np.ndarray  # int8, with the output channels first.
    weight_scale: np.ndarray  # One for each output channel.
    bias: np.ndarray  # float32.

    @property
    def integer_bias(self) -> np.ndarray:
        """The bias in the units of the integer products."""
        return np.rint(self.bias.astype(np.float64) / self.encoding.scale / self.weight_scale)


class _IntegerConverter:
    def __init__(self, model: ModelProto) -> None:
        self._op = GraphEditor(model, "cpu/")
        self._index = self._op.index
        # The output of a Q -> the uint8 tensor that takes its place.
        self._unsigned: dict[str, tuple[str, _Encoding]] = {}
        # A float tensor -> the same with its channels last, as a matrix product gives it.
        self._channels_last: dict[str, str] = {}
        # An output of a Concat or the like -> the same, where it could be made from bytes.
        self._picked: dict[str, tuple[str, _Encoding]] = {}

    def convert(self) -> ModelProto:
        for node in self._op.model.graph.node:
            if node.op_type == "QuantizeLinear":
                self._quantise(node)
            elif node.op_type == "DequantizeLinear":
                self._dequantise(node)
            elif layer := self._as_integer_layer(node):
                self._write_layer(layer)
            elif self._can_keep_channels_last(node):
                self._keep_channels_last(node)
            else:
                self._op.keep(node)  # It is dropped later if all its readers take bytes.
                self._pick_bytes(node)
        result = self._op.finish()
        result.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
        return result

    def _quantise(self, node: NodeProto) -> None:
        if node.output[0] in self._unsigned:  # A QLinearConv has made it already.
            return
        encoding, picked = self._choose_encoding(node), self._picked.get(node.input[0])
        if picked and picked[1].scale == encoding.scale:
            self._unsigned[node.output[0]] = picked
            return
        source = self._channels_last.get(node.input[0], node.input[0])
        tensor = self._op("QuantizeLinear", source, *self._parameters(encoding))
        if source != node.input[0]:  # Bytes are the cheapest to turn, if a reader needs that.
            tensor = self._op("Transpose", tensor, perm=_TO_CHANNELS_FIRST)
        self._replace_quantised(node, tensor, encoding)

    def _dequantise(self, node: NodeProto) -> None:
        """Keep it for any reader that stays in float. If there is none, it is dropped later."""
        if node.input[0] in self._unsigned:
            tensor, encoding = self._unsigned[node.input[0]]
            self._op("DequantizeLinear", tensor, *self._parameters(encoding), name=node.output[0])
        else:
            self._op.keep(node)

    def _pick_bytes(self, node: NodeProto) -> None:
        """Repeat a Concat or the like on bytes, if its inputs all have one encoding."""
        sources = [self._bytes_of(name) for name in selected_inputs(node)]
        found = [source for source in sources if source is not None]
        if not found or len(found) < len(sources):
            return
        encoding = found[0][1]
        if any(other != encoding for _, other in found):
            return
        inputs = [tensor for tensor, _ in found] + node.input[len(found) :]
        if (cells := self._cells_repeated(node)) is not None:
            outputs = [self._repeat_pixels(inputs[0], cells)]
        else:
            names = [""] * len(node.output)
            outputs = self._op.several(node.op_type, names, *inputs, **attributes(node))
        for name, output in zip(node.output, outputs, strict=True):
            self._picked[name] = output, encoding

    def _cells_repeated(self, node: NodeProto) -> np.ndarray | None:
        """If a node only doubles an image, return (H, W): the pixel that each output copies."""
        settings = attributes(node)
        rule = settings.get("coordinate_transformation_mode"), settings.get("nearest_mode")
        before, after = self._shape(node.input[0]), self._shape(node.output[0])
        if rule != (b"asymmetric", b"floor") or len(before) != 4:
            return None
        batch, channels, height, width = before
        if after != [batch, channels, 2 * height, 2 * width]:
            return None
        pixels = np.arange(height * width, dtype=np.int32).reshape(height, width)
        return pixels.repeat(2, axis=0).repeat(2, axis=1)

    def _repeat_pixels(self, tensor: str, cells: np.ndarray) -> str:
        """With the channels last, Resize copies byte by byte, and Gather pixel by pixel."""
        op = self._op
        last = op("Transpose", tensor, perm=_TO_CHANNELS_LAST)
        pixels = op("Reshape", last, [0, int(cells.max()) + 1, -1])
        repeated = op("Gather", pixels, op.constant(cells), axis=1)
        return op("Transpose", repeated, perm=_TO_CHANNELS_FIRST)

    def _can_keep_channels_last(self, node: NodeProto) -> bool:
        """Whether it is a step of a swish or its gains, after a matrix product."""
        if node.op_type not in ("Sigmoid", "HardSwish", "Mul"):
            return False
        if node.input[0] not in self._channels_last:
            return False
        other, shape = node.input[-1], self._index.shape(node.input[-1])
        is_gain = other in self._index.constants and len(shape) == 4 and shape[2:] == [1, 1]
        return is_gain or other in self._channels_last

    def _keep_channels_last(self, node: NodeProto) -> None:
        inputs = [self._channels_last[node.input[0]]]
        for name in node.input[1:]:
            if name in self._channels_last:
                inputs.append(self._channels_last[name])
            else:  # A Mul is far quicker over whole rows than pixel by pixel.
                row = np.tile(self._index.array(name), self._index.shape(node.input[0])[3])
                inputs.append(self._op.constant(row.transpose(_TO_CHANNELS_LAST)))
        self._give_channels_last(node.output[0], self._op(node.op_type, *inputs))

    def _give_channels_last(self, name: str, tensor: str) -> None:
        self._channels_last[name] = tensor
        self._op("Transpose", tensor, name=name, perm=_TO_CHANNELS_FIRST)

    def _bytes_of(self, tensor: str) -> tuple[str, _Encoding] | None:
        dequantise = self._index.made_by(tensor, "DequantizeLinear")
        return self._unsigned.get(dequantise.input[0]) if dequantise else None

    def _choose_encoding(self, quantise: NodeProto) -> _Encoding:
        zero = 0 if never_negative(self._index, quantise.input[0]) else _SIGNED_ZERO
        return _Encoding(scale=self._index.array(quantise.input[1]), zero=zero)

    def _replace_quantised(self, quantise: NodeProto, tensor: str, encoding: _Encoding) -> None:
        if encoding.zero == 0:  # int8 stops at 127, where uint8 would go on to 255.
            tensor = self._op("Clip", tensor, self._byte(0), self._byte(127))
        self._unsigned[quantise.output[0]] = tensor, encoding

    def _parameters(self, encoding: _Encoding) -> tuple[str, str]:
        return self._op.constant(encoding.scale), self._byte(encoding.zero)

    def _weight(self, values: np.ndarray, encoding: _Encoding) -> tuple[str, str]:
        """Add a weight and its zero point, in a type whose products with the input are exact."""
        if encoding.zero == 0 or not _saturates():  # Two products of 127 by 127 fit in 16 bits.
            return self._op.constant(values), self._op.constant(np.int8(0))
        unsigned = (values.astype(np.int16) + _SIGNED_ZERO).astype(np.uint8)
        return self._op.constant(unsigned), self._byte(_SIGNED_ZERO)

    def _byte(self, value: int) -> str:
        return self._op.constant(np.uint8(value))

    def _as_integer_layer(self, node: NodeProto) -> _IntegerLayer | None:
        if node.op_type not in ("Conv", "Gemm"):
            return None
        index = self._index
        data, weights = (index.made_by(name, "DequantizeLinear") for name in node.input[:2])
        if data is None or weights is None:
            return None
        tensor, encoding = self._unsigned[data.input[0]]
        scale = index.array(weights.input[1])
        return _IntegerLayer(
            node=node,
            input=tensor,
            encoding=encoding,
            weight=index.array(weights.input[0]),
            weight_scale=scale,
            bias=index.array(node.input[2]) if any(node.input[2:]) else np.zeros_like(scale),
        )

    def _write_layer(self, layer: _IntegerLayer) -> None:
        node, settings = layer.node, attributes(layer.node)
        pools, quantise = self._path_to_quantise(node.output[0])
        bias_fits = np.abs(layer.integer_bias).max() < _LARGEST_BIAS
        if quantise and node.op_type == "Conv" and bias_fits:
            self._write_integer_conv(layer, pools, quantise)
        elif settings.get("group", 1) == 1 and not _has_thin_patches(layer):
            self._write_product(layer)
        else:  # A grouped convolution has no integer operator with a float result.
            weight = layer.weight * layer.weight_scale[:, None, None, None]
            inputs = node.input[0], weight, layer.bias
            self._op("Conv", *inputs, name=node.output[0], label=node.name, **settings)

    def _path_to_quantise(self, tensor: str) -> tuple[list[NodeProto], NodeProto | None]:
        """Return the Q that alone reads a tensor, if only a ReLU and max pools come between.

        The pools come first in the result. The ReLU needs no node: a zero point of 0 does its work.
        """
        pools = []
        while node := self._index.only_reader(tensor, "Relu", "MaxPool"):
            if node.op_type == "MaxPool":
                pools.append(node)
            tensor = node.output[0]
        return pools, self._index.only_reader(tensor, "QuantizeLinear")

    def _write_integer_conv(
        self, layer: _IntegerLayer, pools: list[NodeProto], quantise: NodeProto
    ) -> None:
        op, result = self._op, self._choose_encoding(quantise)
        tensor, values = layer.input, layer.weight
        missing = -values.shape[1] % _CHANNEL_STEP
        if missing and attributes(layer.node).get("group", 1) == 1:  # As an image's 3 channels.
            batch, _, height, width = self._shape(layer.node.input[0])
            filler = op.constant(np.zeros((batch, missing, height, width), np.uint8))
            tensor = op("Concat", tensor, filler, axis=1)
            values = np.pad(values, [(0, 0), (0, missing), (0, 0), (0, 0)])
        weight, weight_zero = self._weight(values, layer.encoding)
        tensor = op(
            "QLinearConv",
            tensor,
            *self._parameters(layer.encoding),
            weight,
            layer.weight_scale,
            weight_zero,
            *self._parameters(result),
            op.constant(layer.integer_bias.astype(np.int32)),
            label=layer.node.name,
            **attributes(layer.node),
        )
        for pool in pools:
            tensor = op("MaxPool", tensor, **attributes(pool))
        self._replace_quantised(quantise, tensor, result)

    def _write_product(self, layer: _IntegerLayer) -> None:
        op, node = self._op, layer.node
        is_conv = node.op_type == "Conv"
        rows = self._patches(layer) if is_conv else layer.input
        weight = layer.weight.transpose(_TO_CHANNELS_LAST) if is_conv else layer.weight
        columns = weight.reshape(len(weight), -1).T
        matrix, matrix_zero = self._weight(columns, layer.encoding)
        input_scale, input_zero = self._parameters(layer.encoding)
        result = op(
            "MatMulIntegerToFloat",
            rows,
            matrix,
            input_scale,
            layer.weight_scale,
            input_zero,
            matrix_zero,
            layer.bias,
            name="" if is_conv else node.output[0],
            label=node.name,
            domain=_MICROSOFT,
        )
        if is_conv:
            self._give_channels_last(node.output[0], result)

    def _patches(self, conv: _IntegerLayer) -> str:
        """Return (B, H, W, kernel rows * columns * C): what a convolution reads for each output."""
        op, settings = self._op, attributes(conv.node)
        tensor = op("Transpose", conv.input, perm=_TO_CHANNELS_LAST)
        batch, channels, height, width = self._shape(conv.node.input[0])
        cells = _cells_read(height, width, conv.weight.shape[2:], settings)
        if cells.shape == (height, width, 1, 1) and not any(settings.get("pads", [])):
            return tensor
        padding = op.constant(np.full((batch, 1, channels), conv.encoding.zero, np.uint8))
        pixels = op("Concat", op("Reshape", tensor, [0, -1, channels]), padding, axis=1)
        patches = op("Gather", pixels, op.constant(cells), axis=1)
        return op("Reshape", patches, [0, 0, 0, -1])

    def _shape(self, tensor: str) -> list[int]:
        """A Q/DQ pair's own tensors have no declared shape."""
        while node := self._index.made_by(tensor, "DequantizeLinear", "QuantizeLinear"):
            tensor = node.input[0]
        return self._index.shape(tensor)


def _has_thin_patches(layer: _IntegerLayer) -> bool:
    _, channels, *kernel = layer.weight.shape
    return channels < _FEWEST_CHANNELS and math.prod(kernel) > 1


def _cells_read(
    height: int, width: int, kernel: tuple[int, ...], settings: dict[str, Any]
) -> np.ndarray:
    """Return (H, W, kernel rows, kernel columns) int32: the pixels that each output reads.

    Pixels are numbered row by row. The number after the last one stands for the padding.
    """
    top, left, bottom, right = settings.get("pads", [0, 0, 0, 0])
    (stride_y, stride_x), (gap_y, gap_x) = (
        settings.get(name, [1, 1]) for name in ("strides", "dilations")
    )
    pixels = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padded = np.pad(pixels, [(top, bottom), (left, right)], constant_values=pixels.size)
    span = (kernel[0] - 1) * gap_y + 1, (kernel[1] - 1) * gap_x + 1
    return sliding_window_view(padded, span)[::stride_y, ::stride_x, ::gap_y, ::gap_x]


@cache
def _saturates() -> bool:
    """Whether pairs of uint8 by int8 products are summed in 16 bits, as on x86 without VNNI."""
    terms = 64
    op = GraphWriter("")
    op("MatMulInteger", "bytes", op.constant(np.full((terms, 16), 127, np.int8)), name="sums")
    inputs = [helper.make_tensor_value_info("bytes", TensorProto.UINT8, None)]
    outputs = [helper.make_tensor_value_info("sums", TensorProto.INT32, None)]
    graph = helper.make_graph(op.nodes, "probe", inputs, outputs, op.constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    (sums,) = session.run(None, {"bytes": np.full((4, terms), 255, np.uint8)})
    return bool((sums != 255 * 127 * terms).any())
