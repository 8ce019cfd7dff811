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
from edgedet.runtime.gpu_backend import RESULT_TYPES, result_shapes
from edgedet.spec import ModelSpec

if TYPE_CHECKING:
    from onnx import ModelProto

VERSION = "1"  # Of the plugins' tensors and fields. A plan asks for the one that built it.


class TensorLayout(NamedTuple):
    """How one input of a plugin lies in memory."""

    shape: tuple[int, ...]
    channels_last: bool


# Enqueues a plugin's kernels. It takes the inputs, their layouts, the outputs and the stream.
Launch = Callable[[Sequence[Tensor], Sequence[TensorLayout], Sequence[int], int], None]


@dataclass(frozen=True, kw_only=True)
class Operator:
    """What one plugin does, apart from TensorRT's protocol."""

    output_types: tuple[str, ...]  # "int32", "float32", or "last" for that of the last input.
    float32_input: int  # The index of the input that must be float32. Others may also be float16.
    # Gives the outputs' shapes. It may pass on sides of the inputs, which are opaque.
    shapes: Callable[[ModelSpec, Sequence[Any]], list[tuple[Any, ...]]]
    prepare: Callable[[Gpu, ModelSpec], Launch]  # Allocates what the kernels need.
    reads_maps: bool = False  # Whether the inputs after the first are feature maps.


def _proposal_shapes(spec: ModelSpec, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    assert spec.two_stage
    return [(spec.batch,), (spec.batch, spec.two_stage.proposals.selection.max_per_img, 4)]


def _pooled_shapes(spec: ModelSpec, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    assert spec.two_stage
    rois, size = spec.two_stage.proposals.selection.max_per_img, spec.two_stage.pooling.output_size
    channels = inputs[1][1]  # Of the first feature map.
    return [(spec.batch * rois, channels, size, size)]


def _decoding(decoder: Decoder) -> Launch:
    def launch(
        inputs: Sequence[Tensor],
        layouts: Sequence[TensorLayout],
        outputs: Sequence[int],
        stream: int,
    ) -> None:
        *head_outputs, geometry = inputs
        decoder.run(head_outputs, geometry.address, Results(*outputs), stream)

    return launch


def _pooling(gpu: Gpu, spec: ModelSpec) -> Launch:
    assert spec.two_stage
    pooling = spec.two_stage.pooling

    def launch(
        inputs: Sequence[Tensor],
        layouts: Sequence[TensorLayout],
        outputs: Sequence[int],
        stream: int,
    ) -> None:
        maps = [
            FeatureMap(tensor.address, layout.shape, layout.channels_last)
            for tensor, layout in zip(inputs[1:], layouts[1:], strict=True)
        ]
        rois, rois_per_image = inputs[0].address, layouts[0].shape[1]
        pooled = Tensor(outputs[0], inputs[-1].half)
        roi_align(gpu, pooling, rois, rois_per_image, maps, pooled, stream)

    return launch


OPERATORS = {
    "EdgedetNMS": Operator(
        output_types=RESULT_TYPES,
        float32_input=-1,  # The geometry.
        shapes=lambda spec, inputs: list(result_shapes(spec).values()),
        prepare=lambda gpu, spec: _decoding(Decoder.for_detections(gpu, spec)),
    ),
    "EdgedetProposals": Operator(
        output_types=("int32", "float32"),  # The count and the RoIs.
        float32_input=-1,  # The geometry.
        shapes=_proposal_shapes,
        prepare=lambda gpu, spec: _decoding(Decoder.for_proposals(gpu, spec)),
    ),
    "EdgedetRoiAlign": Operator(
        output_types=("last",),
        float32_input=0,  # The RoIs.
        shapes=_pooled_shapes,
        prepare=_pooling,
        reads_maps=True,
    ),
}


def describe_nodes(model: ModelProto, spec: ModelSpec) -> None:
    """Give edgedet's nodes the attributes from which TensorRT's parser makes the plugins."""
    from onnx.helper import make_attribute  # Running a plan starts sooner without onnx.

    attributes = {"plugin_version": VERSION, "plugin_namespace": "", "spec": spec.to_json()}
    for node in model.graph.node:
        if node.op_type in OPERATORS:
            node.attribute.extend(make_attribute(*item) for item in attributes.items())


class _Owner(threading.local):
    value: tuple[Gpu, ModelSpec] | None = None


_owner = _Owner()


@contextmanager
def plugins_owned_by(gpu: Gpu, spec: ModelSpec) -> Iterator[None]:
    """Configure the plugins of each execution context that this thread makes in the block.

    Outside such a block, a plugin makes a `Gpu` of its own and uses the spec in the plan.

    Args:
        gpu: Owns their memory, so that closing it frees that too.
        spec: Replaces the plan's. Its score threshold may be higher.
    """
    _owner.value = gpu, spec
    try:
        yield
    finally:
        _owner.value = None


@cache
def register_plugins(library: TensorRT) -> dict[str, Any]:
    """Register the plugins' creators with TensorRT, once, and return them by name.

    Raises:
        EdgedetError: This release of TensorRT does not work with the installed NumPy.
    """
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
            self._name = name
            self._operator = OPERATORS[name]
            self._spec = spec
            self._gpu = gpu
            self._launch: Launch | None = None
            self._fields: _Fields | None = None
            self.plugin_name, self.plugin_version, self.plugin_namespace = name, VERSION, ""
            self.num_outputs = len(self._operator.output_types)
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
            return [kinds[name] for name in self._operator.output_types]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            outputs = []
            for shape in self._operator.shapes(self._spec, inputs):
                outputs.append(api.DimsExprs(len(shape)))
                for axis, side in enumerate(shape):
                    outputs[-1][axis] = builder.constant(side) if isinstance(side, int) else side
            return outputs

        def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
            # `tensors` holds the `inputs` inputs, then the outputs. TensorRT has already settled
            # those before `position`.
            types = [tensors[index].desc.type for index in range(position + 1)]
            if position >= inputs:
                allowed = [self.get_output_data_types(types[:inputs])[position - inputs]]
            elif position == self._operator.float32_input % inputs:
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
                TensorLayout(tuple(tensor.dims), maps and tensor.format == api.TensorFormat.HWC8)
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
