"""Launches candidates.cu and nms.cu: from a head's outputs to boxes, with no wait for the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_uint, c_void_p
from typing import NamedTuple

import numpy as np

from edgedet.boxes import logit_floor
from edgedet.cuda.driver import Gpu, Tensor, pack
from edgedet.errors import EdgedetError
from edgedet.spec import Coder, Decode, ModelSpec

# These are also in candidates.cu.
_SCAN_THREADS, _SCAN_VECTORS, _BLOCK, _BINS = 256, 4, 1024, 4096
_GROUPS = ("class", "level", "all")
_CLIPS = ("before_nms", "after_nms", "never")
# Room in a level's list for scores that are nearly tied with its last. More take a slower path.
_SPARE_SLOTS = 1 << 16


class Results(NamedTuple):
    """The addresses of the outputs. Proposals have no scores or labels."""

    counts: int  # (B,) int32
    boxes: int  # (B, max_per_img, 4) float32
    scores: int = 0  # (B, max_per_img) float32
    labels: int = 0  # (B, max_per_img) int32


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Level(Structure):
    _fields_ = _fields(
        c_uint,
        "first size keep first_block list_offset list_capacity "
        "columns stride_y stride_x first_base bases",
    )


class _DecodeJob(Structure):
    _fields_ = [
        *_fields(Tensor, "scores deltas corners centerness rois"),
        *_fields(c_void_p, "geometry levels base_anchors"),
        *_fields(c_void_p, "states totals hits lists candidates kept_boxes kept_groups"),
        *_fields(c_void_p, "count boxes out_scores labels"),
        *_fields(c_uint, "num_levels classes anchors list_size max_candidates max_boxes"),
        *_fields(c_uint, "geometry_columns"),
        *_fields(c_int, "logits best_class_only rest_column class_deltas"),
        *_fields(c_int, "rescale clip use_nms group"),
        *_fields(c_float, "raw_floor score_thr iou_thr min_size"),
        *_fields(c_float, "min_log_scale max_log_scale max_shift"),
        *_fields(c_float * 4, "means stds"),
    ]


class Decoder:
    """Owns the workspace of one `Decode`, so it serves one stream at a time.

    Args:
        rois: How many rows a box head has.
        rescale: Whether to divide boxes by the geometry's scales.
        geometry_columns: `Preprocess.geometry_columns`.
    """

    def __init__(
        self,
        gpu: Gpu,
        decode: Decode,
        batch: int,
        *,
        rois: int = 0,
        rescale: bool = True,
        geometry_columns: int = 4,
    ) -> None:
        self._gpu, self._decode, self._batch = gpu, decode, batch
        levels, self._blocks = _plan_levels(decode, rois)
        coder = decode.coder or Coder()  # The kernels do not read it for finished boxes.
        selection, logits = decode.selection, decode.scores == "logits"
        self._job = job = _DecodeJob(
            num_levels=len(levels),
            classes=decode.num_classes,
            anchors=sum(level.size for level in levels) // decode.num_classes,
            list_size=sum(level.list_capacity for level in levels),
            max_candidates=sum(level.keep for level in levels),
            max_boxes=selection.max_per_img,
            geometry_columns=geometry_columns,
            logits=logits,
            best_class_only=selection.best_class_only,
            rest_column=decode.rest_column,
            class_deltas=decode.class_deltas,
            rescale=rescale,
            clip=_CLIPS.index(decode.clip),
            use_nms=selection.use_nms,
            group=_GROUPS.index(selection.nms_group),
            raw_floor=logit_floor(selection.score_thr) if logits else selection.score_thr,
            score_thr=selection.score_thr,
            iou_thr=selection.iou_thr,
            min_size=-math.inf if selection.min_size is None else selection.min_size,
            min_log_scale=-coder.max_log_scale if coder.limit_shrink else -math.inf,
            max_log_scale=coder.max_log_scale,
            max_shift=math.inf if coder.max_shift is None else coder.max_shift,
            means=coder.means,
            stds=coder.stds,
        )
        bytes_per_image = {
            "states": len(levels) * (_BINS + 2) * 4,
            "totals": 4,
            "hits": self._blocks * _SCAN_THREADS // 8,
            "lists": job.list_size * 8,
            "candidates": job.max_candidates * 8,
            "kept_boxes": job.max_boxes * 16,
            "kept_groups": job.max_boxes * 4,
        }
        offsets, size = pack([each * batch for each in bytes_per_image.values()])
        self._workspace = gpu.allocate(size)
        for name, offset in zip(bytes_per_image, offsets, strict=True):
            setattr(job, name, int(self._workspace) + offset)
        bases = np.array([a for level in decode.levels for a in level.base_anchors], np.float32)
        self._constants = gpu.constant(bases.tobytes() + b"".join(map(bytes, levels)))
        job.base_anchors, job.levels = int(self._constants), int(self._constants) + bases.nbytes

    @staticmethod
    def for_detections(gpu: Gpu, spec: ModelSpec) -> Decoder:
        columns = spec.preprocess.geometry_columns
        return Decoder(gpu, spec.decode, spec.batch, rois=spec.rows, geometry_columns=columns)

    @staticmethod
    def for_proposals(gpu: Gpu, spec: ModelSpec) -> Decoder:
        assert spec.two_stage
        return Decoder(gpu, spec.two_stage.proposals, spec.batch, rescale=False)

    def run(self, tensors: Sequence[Tensor], geometry: int, results: Results, stream: int) -> None:
        """Enqueue all of decoding.

        Args:
            tensors: The batch's `decode.tensors`, on the GPU.
            geometry: The address of the (B, `geometry_columns`) float32 geometry.
        """
        self.select(tensors, stream)
        self.suppress(geometry, results, stream)

    def select(self, tensors: Sequence[Tensor], stream: int) -> None:
        """Find each level's best candidates in `decode.tensors`."""
        names = ("scores", *self._decode.tensors[1:])
        for name, tensor in zip(names, tensors, strict=True):
            setattr(self._job, name, tensor)
        per_level = (self._job.num_levels, self._batch, 1), _BLOCK
        scan = (self._blocks, self._batch, 1), _SCAN_THREADS
        for kernel, (grid, threads) in (
            ("clear_counters", per_level),
            ("count_scores", scan),
            ("choose_bins", per_level),
            ("gather_scores", scan),
            ("select_best", per_level),
        ):
            self._gpu.launch(kernel, grid, threads, self._job, stream)

    def suppress(self, geometry: int, results: Results, stream: int) -> None:
        """Decode the candidates of the last `select`, and keep those that survive NMS."""
        job = self._job
        job.geometry = geometry
        job.count, job.boxes, job.out_scores, job.labels = results
        self._gpu.launch("suppress", (self._batch, 1, 1), _BLOCK, job, stream)


def _plan_levels(decode: Decode, rois: int) -> tuple[list[_Level], int]:
    """Return each level's share of the scores and the workspace, and the scan's block count."""
    sizes = [n * decode.num_classes for n in decode.level_rows or [rois]]
    if sum(sizes) >= 1 << 31:
        raise EdgedetError(
            f"This model has {sum(sizes):,} scores an image, and the GPU kernels take 2^31.\n"
            "Export it with a smaller size or fewer classes."
        )
    levels, first, blocks, slots, bases = [], 0, 0, 0, 0
    for index, size in enumerate(sizes):
        keep = min(decode.selection.nms_pre or size, size)
        level = _Level(
            first=first,
            size=size,
            keep=keep,
            first_block=blocks,
            list_offset=slots,
            list_capacity=min(keep + _SPARE_SLOTS, size),
        )
        if decode.levels:
            anchors = decode.levels[index]
            level.columns, (level.stride_y, level.stride_x) = anchors.grid[1], anchors.stride
            level.first_base, level.bases = bases, len(anchors.base_anchors)
        levels.append(level)
        first, slots, bases = first + size, slots + level.list_capacity, bases + level.bases
        # Enough for float32, whose vectors hold 4 scores and may start 3 before the level.
        # In float16, the spare blocks read nothing.
        scores_per_block = _SCAN_THREADS * _SCAN_VECTORS * 4
        blocks += math.ceil((size + 3) / scores_per_block)
    return levels, blocks
