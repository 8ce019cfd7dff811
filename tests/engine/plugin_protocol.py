"""Takes the plugins through NVIDIA's real bindings. Its argument is the module to import.

It is a script because one process can load only one TensorRT, and a fault there is a crash.
"""

import gc
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
from support.heads import ROIS, box_decode, head_spec

from edgedet.engine import plugins, trt
from edgedet.spec import ModelSpec

api = import_module(sys.argv[1])
described = api.DynamicPluginTensorDesc
if not hasattr(api, "TensorFormat"):  # The lean bindings leave it out, with the builder.
    api.TensorFormat = SimpleNamespace(LINEAR=0, CHW2=1, HWC8=2)
    described = lambda: SimpleNamespace(desc=SimpleNamespace())  # noqa: E731
library = trt.TensorRT(trt.CLASSIC, api)
assert plugins.register_plugins(library) is plugins.register_plugins(library)
spec = head_spec(box_decode(2000))
HALF, FLOAT, INT = api.float16, api.float32, api.int32
LINEAR, HWC8 = api.TensorFormat.LINEAR, api.TensorFormat.HWC8
TYPES = {  # Inputs, outputs.
    "EdgedetNMS": ([HALF, FLOAT, FLOAT, FLOAT], [INT, FLOAT, FLOAT, INT]),
    "EdgedetProposals": ([HALF, HALF, FLOAT], [INT, FLOAT]),
    "EdgedetRoiAlign": ([FLOAT, HALF, HALF, HALF], [HALF]),
}


def stored_spec(plugin):
    gc.collect()
    (field,) = plugin.get_fields_to_serialize()
    assert field.type == api.PluginFieldType.CHAR
    return ModelSpec.from_json(field.data.tobytes().rstrip(b"\0"), "the plugin")


def accepts(plugin, inputs, outputs, layouts=None, channels=64):
    tensors = [described() for _ in inputs + outputs]
    layouts = layouts or [LINEAR] * len(tensors)
    for tensor, kind, layout in zip(tensors, inputs + outputs, layouts, strict=True):
        tensor.desc.type, tensor.desc.format = kind, layout
        tensor.desc.dims = api.Dims([2, channels, 9, 9])
    supports = plugin.supports_format_combination
    return all(supports(place, tensors, len(inputs)) is True for place in range(len(tensors)))


for name, (inputs, outputs) in TYPES.items():
    creator = api.get_plugin_registry().get_creator(name, plugins.VERSION, "")
    assert [field.name for field in creator.field_names] == ["spec"]
    text = np.frombuffer(spec.to_json().encode(), np.int8)  # As the ONNX parser passes it.
    field = api.PluginField("spec", text, api.PluginFieldType.CHAR)
    create = api.IPluginCreatorV3One.create_plugin  # Through C++ and back, as TensorRT calls it.
    built = create(creator, "node", api.PluginFieldCollection([field]), api.TensorRTPhase.BUILD)
    clone = built.clone()
    loaded = create(creator, "node", clone.get_fields_to_serialize(), api.TensorRTPhase.RUNTIME)
    attached = loaded.attach_to_context(None)
    assert len({id(built), id(clone), id(loaded), id(attached)}) == 4
    for plugin in (built, clone, loaded, attached):
        assert (plugin.plugin_name, plugin.plugin_version) == (name, plugins.VERSION)
        assert plugin.num_outputs == len(outputs) and stored_spec(plugin) == spec
        assert plugin.get_capability_interface(api.PluginCapabilityType.RUNTIME) is plugin

    assert built.get_output_data_types(inputs) == outputs
    assert accepts(built, inputs, outputs)
    for layout in (api.TensorFormat.CHW2, HWC8):
        assert not accepts(built, inputs, outputs, [layout] * len(inputs + outputs))
    assert not accepts(built, [HALF] * len(inputs), outputs)
    assert not accepts(built, [inputs[0], api.int8, *inputs[2:]], outputs)
    assert not accepts(built, inputs, [*outputs[:-1], api.int8])
assert not accepts(built, [FLOAT, FLOAT, HALF, HALF], [HALF])
channels_last = [LINEAR, HWC8, HWC8, HWC8, LINEAR]
assert accepts(built, inputs, outputs, channels_last)
assert not accepts(built, inputs, outputs, channels_last, channels=60)
assert not accepts(built, [FLOAT] * 4, [FLOAT], channels_last)
assert not accepts(built, inputs, outputs, [LINEAR, HWC8, LINEAR, HWC8, LINEAR])

shapes = [operator.shapes(spec, [None, (2, 64, 9, 9)]) for operator in plugins.OPERATORS.values()]
assert shapes == [
    [(2,), (2, 100, 4), (2, 100), (2, 100)],
    [(2,), (2, ROIS, 4)],
    [(2 * ROIS, 64, 7, 7)],
]
del built, clone, loaded, attached, plugin
gc.collect()
print(library)
