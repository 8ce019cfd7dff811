"""What the GPU back end changes in a TorchScript module. A CPU can check that."""

import pytest

torch = pytest.importorskip("torch")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)
        self.shared = torch.nn.Conv2d(6, 6, 1, bias=False)

    def forward(self, x):
        return self.shared(self.shared(self.first(x)))

    def finish(self, x):
        return self.first(x)


def cudnn_settings(graph):
    """Return each convolution's settings, by the names in PyTorch's own schema."""
    names = [argument.name for argument in torch.ops.aten._convolution.default._schema.arguments]
    wanted = ("benchmark", "deterministic", "cudnn_enabled", "allow_tf32")
    return [
        tuple(node.inputsAt(names.index(name)).toIValue() for name in wanted)
        for node in graph.findAllNodes("aten::_convolution")
    ]


def test_convolutions_are_timed_and_use_no_tf32_whatever_their_trace_says(tmp_path):
    from edgedet.runtime.torchscript import load_module
    from edgedet.runtime.torchscript_gpu import fix_cudnn_settings

    network, x = Network(), torch.randn(1, 4, 9, 11, generator=torch.manual_seed(0))
    torch.jit.trace_module(network, {"forward": x, "finish": x}).save(str(tmp_path / "m"))
    module = load_module(tmp_path / "m", "cpu")
    fix_cudnn_settings(module)
    for name, convolutions in (("forward", 3), ("finish", 1)):
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for _ in range(3):  # The JIT changes its plan after the first call.
                actual = getattr(module, name)(x)
            executed = torch.jit.last_executed_optimized_graph()
            torch.testing.assert_close(actual, getattr(network, name)(x))
        assert cudnn_settings(executed) == [(True, False, True, False)] * convolutions


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs PyTorch 2.9")
def test_a_run_works_beside_the_host_programs_fp32_precision(monkeypatch):
    from edgedet.runtime import torchscript_gpu

    backend = object.__new__(torchscript_gpu.TorchScriptGpuBackend)  # Opening one needs a GPU.
    backend._module = backend.spec = backend._images = backend._geometry = backend._path = None
    monkeypatch.setattr(torchscript_gpu, "run_module", lambda *_: [torch.ones(1)])
    settings = torch.backends.cudnn.conv
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        assert backend._forward() == [torch.ones(1)] and settings.fp32_precision == "ieee"
    finally:
        settings.fp32_precision = before
