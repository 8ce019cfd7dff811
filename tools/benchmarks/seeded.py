"""Seeded models that load the decoder as trained ones do.

New weights score every anchor 0.01, which makes NMS look free. These keep the signal's size from
layer to layer, and their last biases are set so that a frame has about `CANDIDATES` candidates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edgedet.config.load import load_settings
from edgedet.config.presets.torchvision import torchvision_retinanet
from edgedet.config.settings import Settings, with_options

CLASSES = tuple(f"class{index}" for index in range(80))
CANDIDATES = 1000
SCORE_THR = 0.05
_LOGIT_SPREAD, _DELTA_SPREAD = 2.0, 0.2
_BRANCH_GAIN = 0.2  # As in a trained ResNet, a branch adds little, so rounding stays small.


def model_settings(name: str) -> Settings:
    """Return a preset, or MMDetection's RetinaNet, Faster or Cascade R-CNN with 80 classes."""
    if name in ("nano", "small"):
        return load_settings(f"retinanet-{name}")
    if name in ("r18", "r50"):
        changes = {
            "model.data_preprocessor.type": "DetDataPreprocessor",
            "model.backbone.depth": int(name[1:]),
            "model.neck.add_extra_convs": "on_input",
            "model.neck.relu_before_extra_convs": False,
            "model.bbox_head.num_classes": len(CLASSES),
            "model.bbox_head.anchor_generator.type": "AnchorGenerator",
            "model.bbox_head.bbox_coder.type": "DeltaXYWHBBoxCoder",
            "model.test_cfg.min_bbox_size": 0,
            "model.test_cfg.max_per_img": 100,
        }
        return with_options(torchvision_retinanet(1), changes)
    settings, strides = load_settings(f"{name}-nano"), [4, 8, 16, 32, 64]
    model = settings["model"]
    model["backbone"] = {"type": "ResNet", "depth": 50}
    model["neck"] = {"type": "FPN", "out_channels": 256, "num_outs": len(strides)}
    model["rpn_head"]["feat_channels"] = 256
    model["rpn_head"]["anchor_generator"] |= {"strides": strides, "scales": [8]}
    model["rpn_head"]["bbox_coder"] = {"type": "DeltaXYWHBBoxCoder"}
    model["test_cfg"]["rpn"] |= {"nms_pre": 1000, "max_per_img": 1000}
    extractor, heads = (model["roi_head"][key] for key in ("bbox_roi_extractor", "bbox_head"))
    extractor["featmap_strides"], extractor["roi_layer"]["sampling_ratio"] = strides[:4], 0
    for head in heads if isinstance(heads, list) else [heads]:
        head["fc_out_channels"] = 1024
    return settings | {"input_size": [800, 1333]}


@torch.no_grad()
def seed_weights(model: nn.Module, run: Callable[[], object], *, background: int = -1) -> None:
    """Set the weights of one of our models or torchvision's. `run` passes a frame through it.

    Args:
        background: The place of the background among a box head's classes.
    """
    torch.manual_seed(0)
    names = {layer: name for name, layer in model.named_modules()}
    scorers = [m for m, name in names.items() if name.endswith(("_cls", "cls_logits", "cls_score"))]
    movers = [m for m, name in names.items() if name.endswith(("_reg", "bbox_pred"))]
    logits: dict[Any, list[Tensor]] = {layer: [] for layer in scorers}
    settled: set[Tensor] = set()  # Levels share weights: the first call sets them.

    def rescale(layer: Any, _: object, output: Tensor) -> Tensor:
        if layer.weight not in settled:
            settled.add(layer.weight)
            if layer in scorers or layer in movers:
                mean = output.transpose(0, 1).flatten(1).mean(1)
                output = output - mean.reshape(-1, *[1] * (output.dim() - 2))
                gain = (_LOGIT_SPREAD if layer in scorers else _DELTA_SPREAD) / output.std()
                layer.bias.copy_(-mean * gain)
            else:
                gain = 1 / output.std()
            layer.weight *= gain
            output = output * gain
        if layer in scorers:
            logits[layer].append(output)
        return output

    def measure(norm: Any, inputs: Sequence[Tensor]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)) / 2)
        norm.running_var.fill_(inputs[0].var())

    hooks = []
    for layer, name in names.items():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.zero_()
            hooks.append(layer.register_forward_hook(rescale))
        elif isinstance(layer, nn.BatchNorm2d):
            block = model.get_submodule(name.rpartition(".")[0])
            last = getattr(block, "bn3", getattr(block, "bn2", None))
            layer.weight.fill_(_BRANCH_GAIN if layer is last and "layer" in name else 1)
            hooks.append(layer.register_forward_pre_hook(measure))
    model.eval()
    run()
    for hook in hooks:
        hook.remove()

    if stages := [layer for layer in scorers if isinstance(layer, nn.Linear)]:
        lift = _background_lift(torch.stack([logits[s][0] for s in stages]).mean(0), background)
        for stage in stages:
            stage.bias[background] += lift
    else:
        (layer,) = logits
        layer.bias += shift_for(torch.cat([x.flatten() for x in logits[layer]]), CANDIDATES)


def shift_for(logits: Tensor, count: int) -> float:
    """Return what to add to flat `logits` so that `count` of them pass the threshold."""
    edge = logits.float().topk(min(count + 1, len(logits))).values[-2:].mean()
    return math.log(SCORE_THR / (1 - SCORE_THR)) - float(edge)


def _background_lift(logits: Tensor, background: int) -> float:
    """Return what to add to the background's logit to leave about one candidate for each RoI."""
    is_background = torch.zeros_like(logits[0])
    is_background[background] = 1

    def excess(lift: float) -> int:
        passing = (logits + lift * is_background).softmax(1) * (1 - is_background) > SCORE_THR
        return abs(int(passing.sum()) - min(CANDIDATES, len(logits)))

    return min((step / 4 for step in range(60)), key=excess)
