"""Backbones: from images to feature maps. A new one is a class and a row in `BACKBONES`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import timm
from timm.models import resnet
from torch import Tensor, nn

from edgedet.config.parts import Activation, BackboneSettings, Norm
from edgedet.errors import EdgedetError
from edgedet.models.csp_blocks import DEFAULT_NORM, ConvStyle, CspLayer, PoolingPyramid
from edgedet.records import require

_DEPTHS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# Each CSPNeXt stage's channels and blocks, before the config's factors.
_CSP_STEM = 64
_CSP_STAGES = {
    "P5": ((128, 3), (256, 6), (512, 6), (1024, 3)),
    "P6": ((128, 3), (256, 6), (512, 6), (768, 3), (1024, 3)),
}


class Backbone(nn.Module):
    """Built from its `Settings`. Takes (B, 3, H, W) images, and returns maps, finest first."""

    Settings: ClassVar[type[BackboneSettings]]
    channels: list[int]  # Of each map.

    def fixed_statistics(self) -> list[nn.Module]:
        """Return the modules whose batch norms keep their stored statistics in training."""
        return []

    def train(self, mode: bool = True) -> Backbone:
        super().train(mode)
        for module in self.fixed_statistics():
            module.eval()
        return self


@dataclass(frozen=True, kw_only=True)
class ResNetSettings(BackboneSettings):
    depth: Literal[18, 34, 50, 101, 152]
    groups: int = 1
    base_width: int = 4
    num_stages: Literal[1, 2, 3, 4] = 4
    strides: tuple[int, ...] = (1, 2, 2, 2)
    dilations: tuple[int, ...] = (1, 1, 1, 1)
    out_indices: tuple[int, ...] = (0, 1, 2, 3)
    style: Literal["pytorch", "caffe"] = "pytorch"
    frozen_stages: int = -1
    norm_cfg: Norm = Norm()
    norm_eval: bool = True
    zero_init_residual: bool = True
    in_channels: Literal[3] = 3
    base_channels: Literal[64] = 64
    deep_stem: Literal[False] = False
    avg_down: Literal[False] = False
    dcn: None = None
    plugins: None = None
    conv_cfg: None = None
    stage_with_dcn: object = None
    with_cp: object = None

    def __post_init__(self) -> None:
        require(self.norm_cfg.type != "GN", "norm_cfg.type cannot be 'GN'")
        require(self.groups == 1 or self.depth >= 50, "groups need a depth of 50 or more")
        per_stage = len(self.strides) == len(self.dilations) == self.num_stages
        require(per_stage, "strides and dilations need one value for each stage")
        exist = all(0 <= index < self.num_stages for index in self.out_indices)
        require(self.out_indices and exist, "out_indices must name stages that exist")


class ResNet(Backbone):
    """ResNet and ResNeXt, with MMDetection's strides, dilations and frozen stages."""

    Settings = ResNetSettings

    def __init__(self, settings: ResNetSettings) -> None:
        super().__init__()
        self.settings, norm = settings, settings.norm_cfg
        block: Any = resnet.Bottleneck if settings.depth >= 50 else resnet.BasicBlock
        norm_layer: Any = partial(nn.BatchNorm2d, eps=norm.eps, momentum=norm.momentum)
        net = resnet.ResNet(
            block,
            _DEPTHS[settings.depth],
            num_classes=0,
            cardinality=settings.groups,
            base_width=settings.base_width if settings.groups > 1 else 64,
            norm_layer=norm_layer,
            zero_init_last=settings.zero_init_residual,
        )
        self.conv1, self.bn1, self.act1, self.maxpool = net.conv1, net.bn1, net.act1, net.maxpool
        for index in range(settings.num_stages):
            stage = net.get_submodule(f"layer{index + 1}")
            _set_strides(stage, settings.strides[index], settings.dilations[index], settings.style)
            self.add_module(f"layer{index + 1}", stage)
        self.channels = [64 * 2**index * block.expansion for index in settings.out_indices]
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(norm.requires_grad)
        for module in self._frozen():
            module.requires_grad_(False)

    def _stages(self) -> list[nn.Module]:
        return [self.get_submodule(f"layer{i + 1}") for i in range(self.settings.num_stages)]

    def _frozen(self) -> list[nn.Module]:
        count = self.settings.frozen_stages
        return [self.conv1, self.bn1, *self._stages()[:count]] if count >= 0 else []

    def fixed_statistics(self) -> list[nn.Module]:
        return list(self.children()) if self.settings.norm_eval else self._frozen()

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        maps = []
        for stage in self._stages():
            x = stage(x)
            maps.append(x)
        return [maps[index] for index in self.settings.out_indices]


def _set_strides(stage: Any, stride: int, dilation: int, style: str) -> None:
    for block in stage:
        spatial = block.conv2 if isinstance(block, resnet.Bottleneck) else block.conv1
        spatial.dilation = spatial.padding = (dilation, dilation)
        spatial.stride = (1, 1)
        if block is stage[0]:
            # Caffe's bottleneck strides in its first 1x1, and PyTorch's in its 3x3.
            (block.conv1 if style == "caffe" else spatial).stride = (stride, stride)
            if block.downsample is not None:
                block.downsample[0].stride = (stride, stride)


@dataclass(frozen=True, kw_only=True)
class TimmSettings(BackboneSettings):
    """Any timm model that gives feature maps. `frozen_stages` of them stay fixed, finest first."""

    model_name: str
    out_indices: tuple[int, ...]
    pretrained: bool = True
    frozen_stages: int = 0
    init_cfg: None = None  # `pretrained` takes its place.


class TimmBackbone(Backbone):
    Settings = TimmSettings

    def __init__(self, settings: TimmSettings) -> None:
        super().__init__()
        # A name with a source, such as "hf-hub:", would make timm fetch a model's definition.
        if ":" in settings.model_name or not timm.is_model(settings.model_name):
            raise EdgedetError(f"timm has no model {settings.model_name!r}. Check model_name.")
        self.net: Any = timm.create_model(
            settings.model_name, features_only=True, out_indices=settings.out_indices
        )
        features: Any = self.net.feature_info
        self.channels = features.channels()
        self.frozen: list[str] = []
        if settings.frozen_stages > 0:
            last = features.info[settings.frozen_stages - 1]["module"]
            names = [name for name, _ in self.net.named_modules()]
            # All that is registered up to that map, but for the containers that also hold more.
            before = [
                name for name in names[1 : names.index(last)] if not last.startswith(f"{name}.")
            ]
            # Only the outermost: fusing a norm takes away the modules inside it.
            self.frozen = [n for n in (*before, last) if n.rpartition(".")[0] not in before]
        for module in self.fixed_statistics():
            module.requires_grad_(False)

    def fixed_statistics(self) -> list[nn.Module]:
        return [self.net.get_submodule(name) for name in self.frozen]

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.net(x)


@dataclass(frozen=True, kw_only=True)
class CspNextSettings(BackboneSettings):
    """In `out_indices` and `frozen_stages`, the stem is stage 0."""

    arch: Literal["P5", "P6"] = "P5"
    deepen_factor: float = 1.0
    widen_factor: float = 1.0
    out_indices: tuple[int, ...] = (2, 3, 4)
    frozen_stages: int = -1
    use_depthwise: bool = False
    expand_ratio: float = 0.5
    spp_kernel_sizes: tuple[int, ...] = (5, 9, 13)
    channel_attention: bool = True
    norm_cfg: Norm = DEFAULT_NORM
    act_cfg: Activation = Activation()
    norm_eval: bool = False
    arch_ovewrite: None = None  # MMDetection's spelling.
    conv_cfg: None = None

    def __post_init__(self) -> None:
        last = len(_CSP_STAGES[self.arch])
        exist = all(0 <= index <= last for index in self.out_indices)
        require(self.out_indices and exist, "out_indices must name stages that exist")
        require(-1 <= self.frozen_stages <= last, f"frozen_stages must be -1 to {last}")
        narrowest = _CSP_STEM * self.widen_factor * min(self.expand_ratio, 0.5)
        positive = self.widen_factor > 0 and narrowest >= 1
        require(positive, "widen_factor and expand_ratio must leave each layer a channel")
        odd = all(size > 0 and size % 2 for size in self.spp_kernel_sizes)
        require(odd, "spp_kernel_sizes must be odd")


class CspNext(Backbone):
    """RTMDet's backbone. Each stage halves the map, and the last also pools it."""

    Settings = CspNextSettings

    def __init__(self, settings: CspNextSettings) -> None:
        super().__init__()
        self.settings, stages = settings, _CSP_STAGES[settings.arch]
        style = ConvStyle(
            norm=settings.norm_cfg, activation=settings.act_cfg, depthwise=settings.use_depthwise
        )
        widths = [int(_CSP_STEM * settings.widen_factor)]
        half = widths[0] // 2
        self.stem = nn.Sequential(
            style.plain(3, half, 3, stride=2),
            style.plain(half, half, 3),
            style.plain(half, widths[0], 3),
        )
        for number, (channels, blocks) in enumerate(stages, 1):
            width, is_last = int(channels * settings.widen_factor), number == len(stages)
            stage = nn.Sequential(style.spatial(widths[-1], width, stride=2))
            if is_last:
                stage.append(PoolingPyramid(width, settings.spp_kernel_sizes, style))
            body = CspLayer(
                width,
                width,
                style,
                depth=max(round(blocks * settings.deepen_factor), 1),
                branch_share=settings.expand_ratio,
                residual=not is_last,
                attention=settings.channel_attention,
            )
            self.add_module(f"stage{number}", stage.append(body))
            widths.append(width)
        self.channels = [width for i, width in enumerate(widths) if i in settings.out_indices]
        for module in self._frozen():
            module.requires_grad_(False)

    def _frozen(self) -> list[nn.Module]:
        return list(self.children())[: self.settings.frozen_stages + 1]

    def fixed_statistics(self) -> list[nn.Module]:
        return list(self.children()) if self.settings.norm_eval else self._frozen()

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for index, stage in enumerate(self.children()):
            x = stage(x)
            if index in self.settings.out_indices:
                maps.append(x)
        return maps


# A backbone's `type` in a config -> its class.
BACKBONES: dict[str, type[Backbone]] = {
    "ResNet": ResNet,
    "ResNeXt": ResNet,
    "CSPNeXt": CspNext,
    "TimmBackbone": TimmBackbone,
}


def build_backbone(settings: BackboneSettings) -> Backbone:
    return BACKBONES[settings.type](settings)
