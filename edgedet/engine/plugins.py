"""TensorRT plugins (IPluginV3) that launch edgedet's kernels from inside an engine.

A plan stores only their one field, the spec. So `register_plugins` must come before it is loaded.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgedet.cuda.decode import Decoder, Results
from edgedet.cuda.driver import Gpu, Tensor
from edgedet.cuda.roi_align import FeatureMap, roi_align
from edgedet.engine.trt import TensorRT
from edgedet.errors import EdgedetError
from edgedet.spec import ModelSpec

if TYPE_CHECKING:
    from onnx import ModelProto

VERSION = "1"  # Of the plugins' tensors and fields. A plan asks for the one that built it.

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    channels_last: bool


Launch = Callable[[Sequence[Tensor], Sequence[Layout], Sequence[int], int], None]


@dataclass(frozen=True)
class Operator:
    """What one plugin does, apart from TensorRT's protocol."""

    outputs: tuple[str, ...]  # Types: "int32", "float32", or "last" for that of the last input.
    exact_input: int  # The input that must be float32. The others may also be float16.
    # Gives the outputs' shapes. It may pass on sides of the inputs, which are opaque.
    shapes: Callable[[ModelSpec, Sequence[Any]], list[tuple[Any, ...]]]
    # Allocates, and gives a function of the inputs, their layouts, the outputs and the stream.
    prepare: Callable[[Gpu, ModelSpec], Launch]
    reads_maps: bool = False  # Whether the inputs after the first are feature maps.


def _nms_shapes(spec: ModelSpec, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    rows = (spec.batch, spec.decode.selection.max_per_img)
    return [(spec.batch,), (*rows, 4), rows, rows]


def _proposal_shapes(spec: ModelSpec, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    assert spec.two_stage
    return [(spec.batch,), (spec.batch, spec.two_stage.proposals.selection.max_per_img, 4)]


def _pooled_shapes(spec: ModelSpec, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    assert spec.two_stage
    rois, size = spec.two_stage.proposals.selection.max_per_img, spec.two_stage.pooling.output_size
    return [(spec.batch * rois, inputs[1][1], size, size)]


def _decoding(decoder: Decoder) -> Launch:
    def launch(
        inputs: Sequence[Tensor], layouts: Sequence[Layout], outputs: Sequence[int], stream: int
    ) -> None:
        decoder.run(inputs[:-1], inputs[-1].address, Results(*outputs), stream)

    return launch


def _pooling(gpu: Gpu, spec: ModelSpec) -> Launch:
    assert spec.two_stage
    pooling = spec.two_stage.pooling

    def launch(
        inputs: Sequence[Tensor], layouts: Sequence[Layout], outputs: Sequence[int], stream: int
    ) -> None:
        maps = [
            FeatureMap(tensor.address, layout.shape, layout.channels_last)
            for tensor, layout in zip(inputs[1:], layouts[1:], strict=True)
        ]
        pooled = Tensor(outputs[0], inputs[-1].half)
        roi_align(gpu, pooling, inputs[0].address, layouts[0].shape[1], maps, pooled, stream)

    return launch


OPERATORS = {
    "EdgedetNMS": Operator(
        ("int32", "float32", "float32", "int32"),
        -1,
        _nms_shapes,
        lambda gpu, spec: _decoding(Decoder.for_detections(gpu, spec)),
    ),
    "EdgedetProposals": Operator(
        ("int32", "float32"),
        -1,
        _proposal_shapes,
        lambda gpu, spec: _decoding(Decoder.for_proposals(gpu, spec)),
    ),
    "EdgedetRoiAlign": Operator(("last",), 0, _pooled_shapes, _pooling, reads_maps=True),
}


def describe_nodes(model: ModelProto, spec: ModelSpec) -> None:
    """Give edgedet's nodes the attributes from which TensorRT's parser makes the plugins."""
    from onnx.helper import make_attribute

    attributes = {"plugin_version": VERSION, "plugin_namespace": "", "spec": spec.to_json()}
    for node in model.graph.node:
        if node.op_type in OPERATORS:
            node.attribute.extend(make_attribute(*item) for item in attributes.items())


class _Owner(threading.local):
    value: tuple[Gpu, ModelSpec] | None = None


_owner = _Owner()


@contextmanager
def plugins_owned_by(gpu: Gpu, spec: ModelSpec) -> Iterator[None]:
    """The plugins of an execution context made in this block allocate on `gpu`, and follow `spec`,
    whose score threshold may differ from the plan's. Elsewhere they look after themselves."""
    _owner.value = gpu, spec
    try:
        yield
    finally:
        _owner.value = None


@cache
def register_plugins(library: TensorRT) -> dict[str, Any]:
    """Register the creators, once, and return them by name."""
    api, plugin_class = library.api, _plugin_class(library)
    probe = _Fields(api, "ok")
    if probe.field.data.tobytes() != probe.data.tobytes():  # 10.3 repeats the first byte.
        raise EdgedetError(
            f"{library} predates NumPy {np.__version__}, and garbles a plugin's settings with it.\n"
            "Run: pip install 'numpy<2'"
        )

    class Creator(api.IPluginCreatorV3One):  # type: ignore[name-defined]
        def __init__(self, name: str) -> None:
            api.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = name, VERSION, ""
            self._fields = _Fields(api, "")
            self.field_names = self._fields.collection

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            text = next(field.data.tobytes() for field in fields if field.name == "spec")
            return plugin_class(self.name, ModelSpec.from_json(text.rstrip(b"\0"), "the plan"))

    creators = {name: Creator(name) for name in OPERATORS}
    for creator in creators.values():
        api.get_plugin_registry().register_creator(creator, "")
    return creators


class _Fields:
    """A collection only points to its fields and their data, so all three are kept together."""

    def __init__(self, api: Any, spec: str) -> None:
        self.data = np.frombuffer(spec.encode() + b"\0", np.int8)
        self.field = api.PluginField("spec", self.data, api.PluginFieldType.CHAR)
        self.collection = api.PluginFieldCollection([self.field])


def _plugin_class(library: TensorRT) -> type:
    api = library.api
    bases = (api.IPluginV3, api.IPluginV3OneCore, api.IPluginV3OneBuild, api.IPluginV3OneRuntime)
    never_freed: list[object] = []  # TensorRT 10.3 crashes when Python frees a plugin.

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, name: str, spec: ModelSpec, gpu: Gpu | None = None) -> None:
            for base in bases:
                base.__init__(self)
            self._name, self._operator, self._spec, self._gpu = name, OPERATORS[name], spec, gpu
            self._launch: Launch | None = None
            self._fields: _Fields | None = None
            self.plugin_name, self.plugin_version, self.plugin_namespace = name, VERSION, ""
            self.num_outputs = len(self._operator.outputs)
            if library.release < (10, 4):
                never_freed.append(self)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self._name, self._spec, self._gpu)

        def attach_to_context(self, context: Any) -> Any:
            gpu, spec = _owner.value or (self._gpu, self._spec)
            return Plugin(self._name, spec, gpu)

        def get_fields_to_serialize(self) -> Any:
            self._fields = self._fields or _Fields(api, self._spec.to_json())
            return self._fields.collection

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            kinds = {"int32": api.int32, "float32": api.float32, "last": input_types[-1]}
            return [kinds[name] for name in self._operator.outputs]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            outputs = []
            for shape in self._operator.shapes(self._spec, inputs):
                outputs.append(api.DimsExprs(len(shape)))
                for axis, side in enumerate(shape):
                    outputs[-1][axis] = builder.constant(side) if isinstance(side, int) else side
            return outputs

        def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
            types = [tensors[index].desc.type for index in range(position + 1)]
            if position >= inputs:
                allowed = [self.get_output_data_types(types[:inputs])[position - inputs]]
            elif position == self._operator.exact_input % inputs:
                allowed = [api.float32]
            elif position > 1 and self._operator.reads_maps:
                allowed = [types[1]]  # The feature maps have one type.
            else:
                allowed = [api.float32, api.float16]
            formats = self._formats(position, tensors, inputs)
            return types[position] in allowed and tensors[position].desc.format in formats

        def _formats(self, position: int, tensors: Any, inputs: int) -> list[Any]:
            """FP16 convolutions write HWC8. Reading that saves a copy of every feature map."""
            if not (self._operator.reads_maps and 0 < position < inputs):
                return [api.TensorFormat.LINEAR]
            first = tensors[1].desc
            if position > 1:  # One format for all maps leaves TensorRT fewer cases to time.
                return [first.format]
            # HWC8 pads the channels to a multiple of 8, and the kernel knows no padding.
            if first.type == api.float16 and first.dims[1] % 8 == 0:
                return [api.TensorFormat.LINEAR, api.TensorFormat.HWC8]
            return [api.TensorFormat.LINEAR]

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """Shapes are static, and the spec has them."""

        def set_tactic(self, tactic: int) -> None:
            """There is only one."""

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            self._prepared()  # Here, because `enqueue` may be captured, and must not allocate.

        def enqueue(
            self, described: Any, _: Any, inputs: Any, outputs: Any, workspace: int, stream: int
        ) -> None:
            halves = [tensor.type == api.float16 for tensor in described]
            maps = self._operator.reads_maps
            layouts = [
                Layout(tuple(tensor.dims), maps and tensor.format == api.TensorFormat.HWC8)
                for tensor in described
            ]
            self._prepared()(list(map(Tensor, inputs, halves)), layouts, outputs, stream)

        def destroy(self) -> None:
            self.__dict__.clear()  # The bindings never drop their references to the plugin.

        def _prepared(self) -> Launch:
            if self._launch is None:
                gpu = self._gpu or Gpu()
                with gpu.current():
                    gpu.load_kernels()
                    self._launch = self._operator.prepare(gpu, self._spec)
            return self._launch

    return Plugin
