"""Faults to seed in a model's runs. Each wraps a `parity.Runner`, whose spec stays right."""

from dataclasses import replace

import numpy as np

from edgedet import Detections
from edgedet.boxes import pairwise_iou
from edgedet.runtime.parity.check import Run
from edgedet.runtime.postprocess import Postprocessor


def in_results(change):
    """A fault after the network: the raw outputs are sound."""

    def seeded(run):
        return lambda spec, images: [
            replace(one, detections=change(one.detections)) for one in run(spec, images)
        ]

    return seeded


def in_network(change):
    """A fault in the raw outputs, which are then decoded soundly."""

    def seeded(run):
        def faulty(spec, images):
            runs = run(spec, images)
            outputs = [[x.copy() for x in one.outputs] for one in runs]
            change(spec, outputs)
            rows = [spec.preprocess.geometry(*image.shape[:2]) for image in images]
            found = map(Postprocessor(spec.decode), outputs, rows)
            return [
                Run(raw, Detections(*boxes, spec.classes))
                for raw, boxes in zip(outputs, found, strict=True)
            ]

        return faulty

    return seeded


def in_settings(change):
    """A back end that misreads its spec."""
    return lambda run: lambda spec, images: run(change(spec), images)


def _drop_one_best_box(run):
    def faulty(spec, images):
        *runs, last = run(spec, images)
        found = last.detections
        rest = Detections(found.boxes[1:], found.scores[1:], found.labels[1:], found.classes)
        return [*runs, replace(last, detections=rest)]

    return faulty


def _silence_best_box(spec, outputs):
    scores, *_, rois = max(outputs, key=lambda raw: raw[0].max())
    row, label = np.unravel_index(scores.argmax(), scores.shape)
    if spec.decode.levels:
        scores[row, label] = -9
    else:  # Or a neighbouring RoI would give the box in its place.
        scores[pairwise_iou(rois[row : row + 1], rois)[0] > 0.3, label] = 1e-4


def _shift_deltas(spec, outputs):
    for raw in outputs:
        anchors = Postprocessor(spec.decode)._anchors if spec.decode.levels else raw[2]
        widths = np.maximum(anchors[:, 2:3] - anchors[:, :1], 1)
        raw[1][:, ::4] += 3 / widths / spec.decode.coder.stds[0]


def _swap_columns(spec, outputs):
    for raw in outputs:
        raw[0][:, [0, 1]] = raw[0][:, [1, 0]]


def _swap_labels(found):
    return replace(found, labels=np.where(found.labels < 2, 1 - found.labels, found.labels))


def _other_channel_order(spec):
    return replace(spec, preprocess=replace(spec.preprocess, rgb=not spec.preprocess.rgb))


def _double_a_stride(spec):
    def doubled(decode):
        first, *others = decode.levels
        return replace(decode, levels=(replace(first, stride=(2 * first.stride[0],) * 2), *others))

    if spec.two_stage is None:
        return replace(spec, decode=doubled(spec.decode))
    proposals = doubled(spec.two_stage.proposals)
    return replace(spec, two_stage=replace(spec.two_stage, proposals=proposals))


FAULTS = {
    "a confident box dropped": _drop_one_best_box,
    "a confident box dropped in the network": in_network(_silence_best_box),
    "a shift": in_results(lambda found: replace(found, boxes=np.add(found.boxes, [3, 0, 3, 0]))),
    "a shift in the network": in_network(_shift_deltas),
    "classes swapped": in_results(_swap_labels),
    "classes swapped in the network": in_network(_swap_columns),
    "RGB for BGR": in_settings(_other_channel_order),
    "a wrong stride": in_settings(_double_a_stride),
}
