"""The second stage of Faster R-CNN, and the several of Cascade R-CNN.

RoIs are (B, R, 4) throughout, with padding rows, so that every shape is known in advance.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.heads import BoxHeadSettings
from edgedet.config.model import SecondStage
from edgedet.config.objective import MaxIouSettings, RandomSampler
from edgedet.models import boxes
from edgedet.models.assigners import IGNORED, assign_max_iou
from edgedet.models.batch import Targets
from edgedet.models.layers import check_channels, init_weights, tower
from edgedet.models.losses import box_loss, normaliser
from edgedet.models.samplers import sample
from edgedet.spec import Decode

Pool = Callable[[Tensor], Tensor]  # From RoIs to their (B * R, C, S, S) features.


class BoxHead(nn.Module):
    def __init__(self, settings: BoxHeadSettings, channels: int) -> None:
        super().__init__()
        check_channels("model.roi_head.bbox_head", settings.in_channels, channels)
        self.settings, self.coder = settings, settings.bbox_coder.to_spec()
        convs, linears = (0, 2) if settings.type == "Shared2FCBBoxHead" else (4, 1)
        self.shared_convs = tower(channels, settings.conv_out_channels, convs, settings.norm_cfg)
        flat = (settings.conv_out_channels if convs else channels) * settings.roi_feat_size**2
        width, classes = settings.fc_out_channels, settings.num_classes
        self.shared_fcs = nn.ModuleList(
            nn.Linear(width if i else flat, width) for i in range(linears)
        )
        self.fc_cls = nn.Linear(width, classes + 1)  # Background is last.
        self.fc_reg = nn.Linear(width, 4 if settings.reg_class_agnostic else 4 * classes)
        init_weights(self.shared_fcs, None)
        init_weights(self.fc_cls, 0.01)
        init_weights(self.fc_reg, 0.001)

    def forward(self, pooled: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        """Return float32 logits (B, R, C + 1) and deltas (B, R, 4 or 4 * C)."""
        x = self.shared_convs(pooled).flatten(1)
        for linear in self.shared_fcs:
            x = linear(x).relu()
        shape = (batch, int(x.shape[0]) // batch, -1)
        return self.fc_cls(x).float().reshape(shape), self.fc_reg(x).float().reshape(shape)

    def deltas_of(self, deltas: Tensor, labels: Tensor) -> Tensor:
        """Return the (B, R, 4) deltas of each RoI's label."""
        if self.settings.reg_class_agnostic:
            return deltas
        return deltas.gather(2, torch.stack([labels * 4 + side for side in range(4)], -1))

    def move(self, rois: Tensor, deltas: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
        moved = boxes.decode(self.coder, rois, self.deltas_of(deltas, labels))
        return boxes.clip(moved, sizes[:, None]) if self.settings.bbox_coder.clip_border else moved


class RoiHead(nn.Module):
    def __init__(self, config: SecondStage, channels: int) -> None:
        super().__init__()
        self.config, settings = config, config.roi_head
        self.pooling = settings.bbox_roi_extractor.to_spec()
        self.cascade = settings.type == "CascadeRoIHead"
        heads = [BoxHead(head, channels) for head in settings.bbox_head]
        self.bbox_head = nn.ModuleList(heads) if self.cascade else heads[0]
        self.reported: list[int] | None = None  # The classes that `finish` gives, if not all.

    @property
    def stages(self) -> list[BoxHead]:
        return [head for head in self.bbox_head.modules() if isinstance(head, BoxHead)]

    def describe(self) -> Decode:
        last = self.stages[-1]
        return Decode(
            num_classes=len(self.reported) if self.reported else last.settings.num_classes,
            boxes="roi_deltas",
            scores="probabilities",
            clip=last.settings.bbox_coder.clip,
            coder=last.coder,
            selection=replace(self.config.test.to_spec(), nms_pre=None, min_size=None),
            class_deltas=not last.settings.reg_class_agnostic,
        )

    def refine(
        self, stage: int, pooled: Tensor, rois: Tensor, geometry: Tensor, carry: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run a stage but the last. Returns better RoIs, and the sum of the logits so far."""
        head = self.stages[stage]
        logits, deltas = head(pooled, int(rois.shape[0]))
        return head.move(rois, deltas, logits[..., :-1].argmax(2), geometry[:, :2]), carry + logits

    def finish(
        self, pooled: Tensor, rois: Tensor, count: Tensor, carry: Tensor
    ) -> tuple[Tensor, ...]:
        """Run the last stage. Returns the tensors that `describe` names.

        Args:
            pooled: (B * R, C, S, S), the features of `rois`.
            count: (B,), how many of each image's RoIs are not padding.
            carry: The sum of the earlier stages' logits, from `refine`, or zero.
        """
        logits, deltas = self.stages[-1](pooled, int(rois.shape[0]))
        probs = ((carry + logits) / len(self.stages)).softmax(2)[..., :-1]
        if self.reported:
            probs = torch.stack([probs[..., label] for label in self.reported], 2)
            if deltas.shape[2] > 4:
                deltas = torch.cat([deltas[..., 4 * k : 4 * k + 4] for k in self.reported], 2)
        # 1, 2, 3, ... made from `rois`, because a trace would fix the device of a torch.arange.
        row = (rois[..., 0] * 0 + 1).cumsum(1)
        return probs * (row <= count[:, None].float()).float()[..., None], deltas, rois

    def forward(
        self, pool: Pool, count: Tensor, rois: Tensor, geometry: Tensor
    ) -> tuple[Tensor, ...]:
        carry = rois.new_zeros(1)
        for stage in range(len(self.stages) - 1):
            rois, carry = self.refine(stage, pool(rois), rois, geometry, carry)
        return self.finish(pool(rois), rois, count, carry)

    def loss(self, pool: Pool, count: Tensor, rois: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return each stage's losses and accuracy, on the first `count` (B,) of the `rois`."""
        usable = torch.arange(rois.shape[1], device=rois.device) < count[:, None]
        losses = {}
        for stage, head in enumerate(self.stages):
            rois, matched, used, added = self._sample(stage, rois, usable, targets)
            positive, box, settings = used & (matched >= 0), matched.clamp(min=0), head.settings
            own = targets.labels.gather(1, box)
            labels = own.masked_fill(~positive, settings.num_classes)
            logits, deltas = head(pool(rois), len(rois))
            errors = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            regression = box_loss(
                settings.loss_bbox,
                head.coder,
                decoded=settings.reg_decoded_bbox,
                anchors=rois,
                deltas=head.deltas_of(deltas, own),
                truth=boxes.pick(targets.boxes, box),
                weight=positive.float(),
            )
            total, prefix = normaliser(used.sum()), f"s{stage}." if self.cascade else ""
            share = self.config.roi_head.stage_loss_weights[stage] / total
            losses[f"{prefix}loss_cls"] = (
                (errors * used).sum() * settings.loss_cls.loss_weight * share
            )
            losses[f"{prefix}acc"] = ((logits.argmax(2) == labels) & used).sum() * 100 / total
            losses[f"{prefix}loss_bbox"] = regression * share
            # For the next stage a background RoI moves by its best class, and added boxes go.
            guide = own.where(positive, logits[..., :-1].argmax(2))
            rois, usable = head.move(rois, deltas.detach(), guide, targets.sizes), used & ~added
        return losses

    def _sample(
        self, stage: int, rois: Tensor, usable: Tensor, targets: Targets
    ) -> tuple[Tensor, ...]:
        """Return the sampled RoIs, their matches, which rows count, and which are true boxes."""
        assigner, sampler = self.config.train[stage].assigner, self.config.train[stage].sampler
        assert isinstance(assigner, MaxIouSettings) and isinstance(sampler, RandomSampler)
        matched, proposed = assign_max_iou(assigner, rois, usable, targets), rois.shape[1]
        if sampler.add_gt_as_proposals:
            itself = torch.arange(targets.real.shape[1], device=rois.device)
            matched = torch.cat([matched, itself.where(targets.real, IGNORED)], 1)
            rois = torch.cat([rois, targets.boxes], 1)
        positive, negative = sample(sampler, matched, tuple(s + stage + 1 for s in targets.seeds))
        used = positive | negative
        rows = used.byte().argsort(dim=1, descending=True, stable=True)[:, : sampler.num]
        return (
            boxes.pick(rois, rows),
            matched.gather(1, rows),
            used.gather(1, rows),
            rows >= proposed,
        )
