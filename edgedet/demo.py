"""The whole job on generated scenes: export, build, infer and profile."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from edgedet import output_kinds
from edgedet.analysis.profile import profile
from edgedet.analysis.profile_run import ProfileOptions
from edgedet.analysis.profiling.report import Profile
from edgedet.cuda.driver import gpu_available
from edgedet.data.scenes import Scene, write_dataset
from edgedet.detector import Detector
from edgedet.engine.builder import build_plan, builder_available
from edgedet.files import PathLike, atomic_write, require_outputs
from edgedet.media.draw import draw_detections
from edgedet.media.images import write_image
from edgedet.media.infer import infer
from edgedet.media.writer import VideoWriter
from edgedet.terminal import console

PRESET = "retinanet-nano"
CHECKPOINT = Path(__file__).parent / "assets" / "demo.pth"
EXPORTED = CHECKPOINT.with_suffix(".onnx")  # Its FP16 export, for a device with no PyTorch.

_SEED = 1007  # Of the video's scene. Training uses the seeds from 0 to 359.
_SHAPES = 6
_FPS = 30
_SECONDS = 4
_SCORE_THR = 0.4
# A narrow neck and head, so that the weights take under 3 MB in FP16.
_RECIPE = {
    "model.neck.out_channels": 32,
    "model.bbox_head.feat_channels": 32,
    "train_cfg.max_epochs": 20,
}


@dataclass(frozen=True)
class DemoResult:
    model: Path  # The file that ran.
    video: Path
    picture: Path
    profile: Profile


def run_demo(folder: PathLike = "runs/demo", *, train: bool = False) -> DemoResult:
    """Run the shipped checkpoint, or with `train` a new one, on the best back end present.

    The model is profiled in a new process, so that the memory and the cold start are the
    detector's own.

    Args:
        folder: For the models, the generated video and the results.
    """
    folder = Path(folder)
    source, video = folder / "scenes.mp4", folder / "annotated.mp4"
    picture, boxes = folder / "annotated.jpg", folder / "boxes.jsonl"
    trained = folder / CHECKPOINT.name if train else None
    require_outputs(
        [
            (trained, output_kinds.DEMO_CHECKPOINT),
            (folder / "demo.onnx", output_kinds.ONNX),
            (folder / "demo.torchscript", output_kinds.TORCHSCRIPT),
            (folder / "demo.plan", output_kinds.PLAN),
            (source, output_kinds.DEMO_SCENES),
            (video, output_kinds.ANNOTATED_VIDEO),
            (picture, output_kinds.ANNOTATED_IMAGE),
            (boxes, output_kinds.DETECTIONS),
        ]
    )
    model = _deploy(train_checkpoint(trained) if trained else CHECKPOINT, folder)
    scene = Scene(_SEED, count=_SHAPES)
    with (
        atomic_write(source, output_kinds.DEMO_SCENES) as temporary,
        VideoWriter(temporary, fps=_FPS) as writer,
    ):
        for frame in range(_FPS * _SECONDS):
            writer.write(scene.frame(frame / _FPS)[0])
    with Detector(model, score_thr=_SCORE_THR) as detector:
        infer(detector, source, output=video, json_path=boxes, score_thr=_SCORE_THR)
        image = scene.frame()[0]
        with atomic_write(picture, output_kinds.ANNOTATED_IMAGE) as temporary:
            write_image(temporary, draw_detections(image, detector(image)))
    options = ProfileOptions(source=str(source), score_thr=_SCORE_THR, layers=False)
    (measured,) = profile([model], options)
    return DemoResult(model=model, video=video, picture=picture, profile=measured)


def _deploy(checkpoint: Path, folder: Path) -> Path:
    """Export and build as far as this machine can, and return the fastest file that it can run."""
    model, gpu = EXPORTED, gpu_available()
    can_export = all(find_spec(package) for package in ("torch", "timm", "onnxsim"))
    if can_export:
        model = _export(checkpoint, folder / "demo.onnx", gpu)
    else:
        console.print("Exporting needs the [train] extra, so the shipped ONNX file is used.")
    if builder_available():
        built = build_plan(model, folder / "demo.plan")
        console.print(f"Built {built.path}.", *built.notes)
        if gpu:
            return built.path
    else:
        console.print(
            "No plan is built, as there is no TensorRT. `edgedet doctor` says how to get it."
        )
    if gpu and can_export:  # With no plan, only TorchScript can use the GPU.
        return _export(checkpoint, folder / "demo.torchscript", gpu)
    return model


def _export(checkpoint: Path, output: Path, gpu: bool) -> Path:
    from edgedet.export.api import export_model

    result = export_model(PRESET, checkpoint, output, precision="fp16" if gpu else "fp32")
    console.print(f"Exported {output}.", *result.notes)
    return output


def train_checkpoint(output: Path) -> Path:
    """Train the demo's detector, and write it with FP16 weights."""
    from edgedet.models.weights_file import read_checkpoint, write_checkpoint
    from edgedet.train.api import train

    with tempfile.TemporaryDirectory() as scratch:
        data = write_dataset(Path(scratch, "data"), train=320, val=40)
        best = read_checkpoint(train(PRESET, data, Path(scratch, "run"), options=_RECIPE).best)
    # Layers that share a tensor must go on sharing it, or the file would hold each copy.
    floats = {name: tensor for name, tensor in best.weights.items() if tensor.is_floating_point()}
    half_by_address = {tensor.data_ptr(): tensor.half() for tensor in floats.values()}
    weights = {name: half_by_address[tensor.data_ptr()] for name, tensor in floats.items()}
    with atomic_write(output, output_kinds.DEMO_CHECKPOINT) as temporary:
        write_checkpoint(temporary, replace(best, weights=weights))
    return output
