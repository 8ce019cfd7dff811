"""Runs TorchScript files on a GPU, between edgedet's kernels and in the same CUDA graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from edgedet.cuda.decode import Decoder, Results
from edgedet.cuda.driver import LEGACY_STREAM, Resource, Tensor, call, require_gpu
from edgedet.cuda.roi_align import FeatureMap, roi_align
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import (
    check_outputs,
    check_shapes,
    damaged,
    input_shapes,
)
from edgedet.runtime.backend import LayerTime
from edgedet.runtime.gpu_backend import Enqueue, GpuBackend, setup_lock
from edgedet.runtime.torchscript import load_module, run_module, time_operators
from edgedet.spec import ModelSpec

# PyTorch keeps a cuBLAS workspace and cached blocks for every stream that it has ever run on.
# So a closed back end hands its stream on to the next one on that GPU.
_idle_streams: dict[int, list[Resource]] = defaultdict(list)

# The last inputs of aten::_convolution, in order. TF32 would round FP32 inputs to 10 bits.
_CUDNN = {"benchmark": True, "deterministic": False, "cudnn_enabled": True, "allow_tf32": False}
_FIRST_CUDNN_INPUT = 9


class TorchScriptGpuBackend(GpuBackend):
    """Runs a TorchScript file in the GPU's primary context, on `stream` or one of its own."""

    def __init__(self, path: Path, spec: ModelSpec, *, stream: int | None = None) -> None:
        require_gpu(f"Running {path} with CUDA")
        super().__init__(spec, f"TorchScript (PyTorch {torch.__version__})", stream)
        if not self._gpu.is_primary():
            raise EdgedetError(
                "PyTorch runs only in a GPU's primary CUDA context, and another is current.\n"
                "Import pycuda.autoprimaryctx in place of pycuda.autoinit, or use a plan."
            )
        self._path, self._device = path, torch.device("cuda", self.device.ordinal)
        self._module: Any = None
        self._outputs: Sequence[torch.Tensor] = ()
        self._torch_stream: Resource | None = None
        with self._opening() as state:
            idle = _idle_streams[self.device.ordinal]
            self._torch_stream = idle.pop() if idle else self._gpu.stream(owned=False)
            if spec.two_stage:
                self._proposals = Decoder.for_proposals(self._gpu, spec)
            with _on_stream(self._device, int(self._torch_stream)), self._explaining():
                self._module = load_module(path, self._device)
                fix_cudnn_settings(self._module)
                self._images = self._view(state.letterbox.images, input_shapes(spec)["images"])
                geometry_shape = (spec.batch, spec.preprocess.geometry_columns)
                self._geometry = self._view(state.letterbox.geometry, geometry_shape)

    def _view(self, address: int, shape: tuple[int, ...]) -> torch.Tensor:
        """Wrap float32 GPU memory as a tensor, with no copy."""
        interface = {"shape": shape, "typestr": "<f4", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)

    def _network(self, stream: int) -> Sequence[Tensor]:
        assert self._torch_stream is not None
        own = int(self._torch_stream)
        self._gpu.wait(own, stream)
        try:
            with (
                setup_lock,
                _on_stream(self._device, own),
            ):  # cuDNN's timing waits for the whole GPU.
                outputs = self._forward()
        finally:
            self._gpu.wait(stream, own)
        check_outputs(self._path, (output.shape for output in outputs), self.spec)
        self._outputs = outputs  # The kernels read them after this has returned.
        return list(map(_kernel_tensor, outputs))

    def _forward(self) -> list[torch.Tensor]:
        # The JIT's optimiser compiles on later calls, which a capture does not allow.
        with torch.no_grad(), torch.jit.optimized_execution(False), self._explaining():
            outputs = run_module(
                self._module, self.spec, self._images, self._geometry, self._propose, self._pool
            )
            return [_readable(output) for output in outputs]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, AttributeError) as problem:
            if "out of memory" in str(problem):
                raise EdgedetError(
                    f"The GPU has too little free memory for {self._path}.\n"
                    "Free some, or export with a smaller size or batch."
                ) from None
            if "no kernel image" in str(problem):
                raise EdgedetError(
                    f"PyTorch {torch.__version__} has no kernels for {self.device}.\n"
                    "Install a build of PyTorch for this GPU, or use a plan from `edgedet build`."
                ) from None
            raise damaged(self._path, problem) from None

    def _propose(
        self, logits: torch.Tensor, deltas: torch.Tensor, geometry: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.spec.two_stage and self._torch_stream
        decode, batch = self.spec.two_stage.proposals, self.spec.batch
        anchors = sum(decode.level_rows)
        check_shapes(
            self._path,
            {"logits": logits.shape, "deltas": deltas.shape},
            {"logits": (batch, anchors, decode.num_classes), "deltas": (batch, anchors, 4)},
        )
        count = geometry.new_empty(batch, dtype=torch.int32)
        rois = geometry.new_empty(batch, decode.selection.max_per_img, 4)
        inputs = _readable(logits), _readable(deltas)
        results = Results(count.data_ptr(), rois.data_ptr())
        tensors = list(map(_kernel_tensor, inputs))
        self._proposals.run(tensors, geometry.data_ptr(), results, int(self._torch_stream))
        return count, rois

    def _pool(self, rois: torch.Tensor, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self.spec.two_stage and self._torch_stream
        pooling, rois = self.spec.two_stage.pooling, rois.float().contiguous()
        levels = []
        packed_maps = []  # Keeps any copies alive until the kernel is enqueued.
        for feature_map in maps:
            channels_last = feature_map.is_contiguous(memory_format=torch.channels_last)
            packed = feature_map if channels_last else feature_map.contiguous()
            packed_maps.append(packed)
            levels.append(FeatureMap(packed.data_ptr(), packed.shape, channels_last))
        batch, count, _ = rois.shape
        size = pooling.output_size
        pooled = maps[0].new_empty(batch * count, maps[0].shape[1], size, size)
        stream = int(self._torch_stream)
        roi_align(
            self._gpu, pooling, rois.data_ptr(), count, levels, _kernel_tensor(pooled), stream
        )
        return pooled

    def _capture(self, enqueue: Enqueue) -> Enqueue | None:
        """PyTorch must do the capturing, so that its allocator keeps the graph's memory."""
        assert self._torch_stream is not None
        own, graph = int(self._torch_stream), torch.cuda.CUDAGraph()
        with _on_stream(self._device, own):
            enqueue(own)  # cuDNN's choices and cuBLAS's handles belong to the calling thread.
            call("cuStreamSynchronize", own)
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                try:
                    enqueue(own)
                finally:
                    graph.capture_end()
            except (EdgedetError, RuntimeError):  # It has just run, so the capture is what failed.
                return None

        device = self._device

        def replay(stream: int) -> None:
            with _on_stream(device, stream):
                graph.replay()

        return replay

    def time_layers(self, images: Sequence[Any], runs: int) -> list[LayerTime]:
        with self._loaded(images) as state:
            state.letterbox.run(state.stream)
            return time_operators(
                lambda: self._network(state.stream), runs, self.spec.precision, on_gpu=True
            )

    def _unload(self) -> None:
        self._module, self._outputs = None, ()
        if self._torch_stream is not None:
            _idle_streams[self.device.ordinal].append(self._torch_stream)
            self._torch_stream = None
            torch.cuda.empty_cache()  # Or the graph's own pool of memory stays reserved.


def fix_cudnn_settings(module: Any) -> None:
    """Give each convolution of a module that has not yet run the settings in `_CUDNN`.

    A trace stores them in each convolution. So `torch.backends.cudnn`, which belongs to the host
    program, is neither read nor changed.
    """
    for name in module._c._method_names():
        graph = module._c._get_method(name).graph
        torch._C._jit_pass_inline(graph)
        for traced in graph.findAllNodes("aten::_convolution"):
            with graph.insert_point_guard(traced):
                for place, value in enumerate(_CUDNN.values(), _FIRST_CUDNN_INPUT):
                    traced.replaceInput(place, graph.insertConstant(value))


def _on_stream(device: torch.device, stream: int) -> AbstractContextManager[None]:
    """Make `stream` PyTorch's current one."""
    if stream == LEGACY_STREAM:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as the kernels read it: contiguous, and float16 or float32."""
    return (tensor if tensor.dtype == torch.float16 else tensor.float()).contiguous()


def _kernel_tensor(tensor: torch.Tensor) -> Tensor:
    return Tensor(tensor.data_ptr(), tensor.dtype == torch.float16)
