"""Ultralytics' own ONNX exports, made offline with seeded weights. It needs that package."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np


def import_ultralytics():
    """Import the peer so that it neither uses the network nor writes in the user's folders."""
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.mkdtemp(prefix="yolo-settings-"))
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    import ultralytics

    return ultralytics


def fitted_yolo(name, images, size=(384, 640), *, boxes_per_image=60):
    """Return Ultralytics' `YOLO` for a network such as "yolo11n", fitted to find something.

    A new network's signal dies out, and all its scores are near 0. So its norms take the images'
    statistics, and its class layers are scaled until about `boxes_per_image` anchors pass 0.25.

    Args:
        images: (H, W, 3) uint8 BGR arrays.
        size: The input's (height, width).
    """
    ultralytics = import_ultralytics()
    import torch
    from ultralytics.data.augment import LetterBox

    torch.manual_seed(0)
    yolo = ultralytics.YOLO(f"{name}.yaml")
    network = yolo.model
    boxed = np.stack([LetterBox(size)(image=image)[..., ::-1] for image in images])
    batch = torch.from_numpy(boxed).permute(0, 3, 1, 2).float() / 255

    head = network.model[-1]
    branches = [*head.cv3, *getattr(head, "one2one_cv3", [])]
    logits = {}
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.data.fill_(0.5)  # At 1, rounding errors grow with each random layer.
            norm.bias.data.fill_(0.5)
    hooks = [
        branch[-1].register_forward_hook(lambda layer, _, out: logits.update({layer: out}))
        for branch in branches
    ]
    with torch.no_grad():
        network.train()(batch)
        for hook in hooks:
            hook.remove()
        for layer, out in logits.items():
            mean, scale = out.mean((0, 2, 3)), 1.5 / out.std((0, 2, 3)).mean()
            best = ((out - mean[:, None, None]) * scale).amax(1).flatten()
            share = min(boxes_per_image / 3 * len(images) / len(best), 0.5)
            layer.weight *= scale
            layer.bias.copy_((layer.bias - mean) * scale - best.quantile(1 - share) - np.log(3))
    network.eval()
    return yolo


def export_yolo(name, path, images, size=(384, 640), *, boxes_per_image=60, **export_options):
    """Write Ultralytics' own export of `fitted_yolo`.

    Args:
        export_options: For `YOLO.export`, such as `dynamic=True`, `nms=True` or `opset=12`.
    """
    yolo = fitted_yolo(name, images, size, boxes_per_image=boxes_per_image)
    with tempfile.TemporaryDirectory() as folder:
        yolo.model.pt_path = str(Path(folder, f"{name}.pt"))  # The export is written next to it.
        options = {"simplify": False, **export_options}
        shutil.move(yolo.export(format="onnx", imgsz=list(size), device="cpu", **options), path)
    return Path(path)
