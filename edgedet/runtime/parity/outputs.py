"""The first half of the parity check: are a network's raw outputs near the reference's?

Rounding is noise that is spread over all outputs. A fault is confined to a level, a class or a few
anchors, or pushes everything one way. So each of those is measured by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edgedet.boxes import pairwise_iou
from edgedet.runtime.postprocess import Candidates, Postprocessor
from edgedet.spec import Decode, Geometry, Precision

Outputs = Sequence[np.ndarray]  # One image's `decode.tensors` in float32, with no batch axis.


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    noise: float  # The root mean square error of a level or a column, over its spread.
    rounding: float  # The same over the size of its values, for outputs that hardly vary.
    score: float  # The change in any one score.
    shift: float  # The median move of the best boxes' sides, in pixels of the network's input.
    # These are for rows that have no fixed place: RoIs, and a transformer's queries.
    roi_iou: float  # The least IoU of a pair.
    lone_rois: float  # The share of rows with no partner, because of ties among the proposals.
    # The share of ranked queries that such ties may give another proposal. FP16 reaches 0.6 in a
    # sound model with 300 of them, and a fault in the boxes moves them all.
    reranked: float
    # Whether finished boxes that no result shows may move further. INT8 moves the score of an
    # anchor that NMS hides, and the box of one on the background, which training never shaped.
    hidden_anchors_may_move: bool = False


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(
        noise=1e-3,
        rounding=1e-6,
        score=1e-3,
        shift=0.02,
        roi_iou=0.99,
        lone_rois=0.02,
        reranked=0.05,
    ),
    "fp16": Tolerance(
        noise=0.05,
        rounding=1e-3,
        score=0.05,
        shift=0.25,
        roi_iou=0.9,
        lone_rois=0.15,
        reranked=0.9,
    ),
    "int8": Tolerance(
        noise=0.5,
        rounding=1e-2,
        score=0.4,
        shift=1.0,
        roi_iou=0.7,
        lone_rois=0.35,
        reranked=0.98,
        hidden_anchors_may_move=True,
    ),
}
_BEST_BOXES = 200  # Of each image, for measuring a shift.
# RoIAlign picks its level and its number of samples by a RoI's size, and a cascade moves a RoI by
# its best class. At those cut-offs rounding changes a whole row, so the worst rows are left out.
_JUMPING_ROIS = 0.05
_STANDS_OUT = 10  # An error of this many times the root mean square is not noise.
_SAME_FEATURES = 0.85  # Under this IoU two RoIs read other features, and their rows may differ.
_ROI_MARGIN = 4  # Pixels.
_SPARE_ROIS = 5  # This many may lack a partner in any case: a share of a few says little.
_SCORE_PER_IOU = 5.0  # A RoI that has moved reads other features, so its score may move too.
_MOST_VALUES = 2**21  # Of one image's scores, for comparing every class with every other.
CONFIDENT = 0.5
_WITNESSES = 3  # An object that this many RoIs have found is not lost by a tie among them.
_SAME_OBJECT, _NEARBY = 0.7, 0.5  # The IoUs of boxes that agree on an object, and that lie on it.
_MOST_QUERIES = 2000  # A head with more rows is dense, and its rows keep their places.
_SAME_PROPOSAL = 0.25  # A ranked query whose box moves by more of a side has another proposal.
_SMALLEST_SIDE = 16.0  # Pixels. Rounding moves a smaller box as far as it moves one of this side.
_SIGMOID_ERROR = 1e-6  # Of a probability, where a runtime approximates the sigmoid.
_FAINTEST = 1e-4  # Probabilities well under this are all alike.
_CLEARLY_NEARER = 0.7  # The ratio of two distances, which is at least 1 for a sound model.


class Measure(NamedTuple):
    kind: str
    value: float
    limit: float
    subject: str  # Such as "the error in its logits of level 2".


def check_outputs(
    decode: Decode,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    geometry: Sequence[Geometry],
    precision: Precision,
    *,
    ranked: bool = False,
) -> str | None:
    """Say how `actual` differs from `expected`, or return None if rounding explains it.

    The three sequences have one entry for each image.

    Args:
        ranked: Whether each row has learned weights of its own, and takes the proposal of its
            rank. Two proposals that nearly tie then change both their rows entirely.
    """
    for ours, theirs in zip(expected, actual, strict=True):
        for name, wanted, found in zip(decode.tensors, ours, theirs, strict=True):
            if found.shape != wanted.shape:
                return f"its {name} have the shape {found.shape}, not {wanted.shape}"
            if not (np.isfinite(wanted).all() and np.isfinite(found).all()):
                return f"its {name} are not finite"
    measure_all = _measure_ranked if ranked and _has_queries(decode) else measure_outputs
    for measure in measure_all(decode, expected, actual, geometry, TOLERANCES[precision]):
        if not measure.value <= measure.limit:
            limit = f"{precision.upper()} allows {measure.limit:.3g}"
            return f"{measure.subject} is {measure.value:.3g}, and {limit}"
    return None


def measure_outputs(
    decode: Decode,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    geometry: Sequence[Geometry],
    tolerance: Tolerance,
) -> Iterator[Measure]:
    """Yield each difference that `check_outputs` judges, with its limit."""
    if decode.boxes == "roi_deltas":
        expected, actual = (
            [(_scores(decode, x), *x[1:]) for x in run] for run in (expected, actual)
        )
        decode = replace(decode, scores="probabilities")
        yield from _lone_rois(expected, actual, tolerance)
        yield from _lone_rois(actual, expected, tolerance)
        pairs = []
        for ours, theirs, row in zip(expected, actual, geometry, strict=True):
            pairs.append(pair := _without_jumps(*_pair_rows(ours, theirs, tolerance)))
            fall = _shared_loss(decode, ours, theirs, row)
            rise = _shared_loss(decode, theirs, ours, row)
            subject = "the change in a confident object's score"
            yield Measure("object", max(fall, rise), tolerance.score, subject)
            # One RoI alone is weaker evidence, so it gets the widest limit in every precision.
            lone = _lone_loss(decode, pair, theirs, row)
            yield Measure("object", lone, TOLERANCES["int8"].score, subject)
        expected, actual = zip(*pairs, strict=True)
    elif _has_queries(decode):
        pairs = [
            _pair_queries(decode, ours, theirs, tolerance)
            for ours, theirs in zip(expected, actual, strict=True)
        ]
        expected, actual = zip(*pairs, strict=True)
        decode = replace(decode, rows=(len(expected[0][0]),))
    yield from _measure_paired(decode, expected, actual, geometry, tolerance)


def _measure_ranked(
    decode: Decode,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    geometry: Sequence[Geometry],
    tolerance: Tolerance,
) -> Iterator[Measure]:
    """Judge the rows that kept their proposals closely, and the others by the objects found."""
    for ours, theirs, row in zip(expected, actual, geometry, strict=True):
        kept = (np.abs(theirs[1] - ours[1]) / _sides(ours[1])).max(axis=1) <= _SAME_PROPOSAL
        subject = "the share of its queries whose boxes are elsewhere"
        limit = min(tolerance.reranked + _SPARE_ROIS / len(kept), 1 - 1 / len(kept))
        yield Measure("lone", float(1 - kept.mean()), limit, subject)
        limits = tolerance
        if not kept.all():
            for first, second in ((ours, theirs), (theirs, ours)):
                mine = _unclipped(decode, CONFIDENT, _BEST_BOXES).candidates(first, row)
                loss = (mine.scores - _best_nearby(decode, mine, second, row)).max(initial=0)
                subject = "the change in a confident object's score"
                yield Measure("object", float(loss), TOLERANCES["int8"].score, subject)
            # Queries attend to each other, so the changed ones disturb the rest a little.
            limits = max(tolerance, TOLERANCES["fp16"], key=lambda allowed: allowed.noise)
        if kept.any():
            wanted, found = ([x[kept] for x in run] for run in (ours, theirs))
            rules = replace(decode, rows=(int(kept.sum()),))
            yield from _measure_paired(rules, [wanted], [found], [row], limits)


def _measure_paired(
    decode: Decode,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    geometry: Sequence[Geometry],
    tolerance: Tolerance,
) -> Iterator[Measure]:
    """Measure two runs whose rows are in one order."""
    if not any(len(ours[0]) for ours in expected):
        return
    yield from _noise(decode, expected, actual, tolerance)
    if decode.boxes == "finished":
        yield from _corner_noise(decode, expected, actual, tolerance)
    yield _score_change(decode, expected, actual, tolerance)
    yield _shift(decode, expected, actual, geometry, tolerance)
    yield _class_order(expected, actual)


def check_colour_order(
    decode: Decode, expected: Sequence[Outputs], actual: Sequence[Outputs]
) -> str | None:
    """Test the outputs for two images, of which one is the other with red and blue swapped.

    A model may care less about colour than INT8 rounds, so this needs no tolerance: it asks only
    which of the reference's two results each of the tested ones is nearer to.
    """
    straight = _distance(decode, expected[0], actual[0]) + _distance(decode, expected[1], actual[1])
    crossed = _distance(decode, expected[1], actual[0]) + _distance(decode, expected[0], actual[1])
    if crossed < _CLEARLY_NEARER * straight:
        return "its outputs are those of an image with red and blue swapped"
    return None


def _noise(
    decode: Decode, expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance
) -> Iterator[Measure]:
    """Measure the error of each level, and of each column: a class, or one of the deltas."""
    for index, name in enumerate(decode.tensors):
        if name in ("rois", "corners"):
            continue
        pairs = ((x[index], y[index]) for x, y in zip(expected, actual, strict=True))
        if name == "probs" and decode.boxes != "roi_deltas":
            name, pairs = "scores' logits", (_as_logits(*pair) for pair in pairs)
        # For each level and column: the count, the sums of the reference's values and of their
        # squares, and the sum of the squared errors. One image at a time keeps the memory small.
        sums = sum(_level_sums(decode, *pair) for pair in pairs)
        assert isinstance(sums, np.ndarray)
        # A small block may hardly vary by chance, so its spread counts as at least the whole's.
        least = _moments(sums)[0]
        blocks = {f"in column {k}": sums[:, :, k] for k in range(sums.shape[2])}
        blocks |= {f"of level {k}": sums[:, k] for k in range(len(decode.level_rows))}
        for place, block in blocks.items():
            spread, size, error = _moments(block)
            limit = tolerance.noise * max(spread, least) + tolerance.rounding * size
            yield Measure("noise", error, limit, f"the error in its {name} {place}")


def _as_logits(wanted: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two runs' probabilities on the scale on which rounding is even noise.

    As probabilities, one faint object would hold all of a column's error.
    """
    found = found - np.clip(found - wanted, -_SIGMOID_ERROR, _SIGMOID_ERROR)
    ours, theirs = (x.astype(np.float64).clip(0, 1) for x in (wanted, found))
    ours, theirs = (np.log((x + _FAINTEST) / (1 - x + _FAINTEST)) for x in (ours, theirs))
    return ours, theirs


def _corner_noise(
    decode: Decode, expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance
) -> Iterator[Measure]:
    """Measure the error of finished boxes as a share of their sides, by level and by column.

    Their spread is that of the whole canvas, so it would allow a small box to be anywhere.
    """
    errors = np.stack(
        [
            (theirs[1] - ours[1]) / _sides(ours[1])
            for ours, theirs in zip(expected, actual, strict=True)
        ]
    )
    if tolerance.hidden_anchors_may_move:
        best = [
            np.maximum(_scores(decode, ours), _scores(decode, theirs)).max(axis=1)
            for ours, theirs in zip(expected, actual, strict=True)
        ]
        errors[np.stack(best) <= decode.selection.score_thr] = np.nan
    levels = np.split(errors, np.cumsum(decode.rows[:-1], dtype=int), axis=1)
    blocks = {f"in column {k}": errors[..., k] for k in range(4)}
    blocks |= {f"of level {k}": level for k, level in enumerate(levels)}
    for place, block in blocks.items():
        judged = block[~np.isnan(block)]
        error = math.sqrt(np.square(judged, dtype=np.float64).mean()) if len(judged) else 0.0
        subject = f"the error in its corners {place}, over the boxes' sides,"
        yield Measure("noise", error, tolerance.noise, subject)


def _sides(boxes: np.ndarray) -> np.ndarray:
    """Return (N, 4): the length against which to measure each coordinate of (N, 4) boxes."""
    return np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], _SMALLEST_SIDE), 2)


def _has_queries(decode: Decode) -> bool:
    """Whether the rows are a set, which a top-k inside the network may give in any order."""
    one_short_level = len(decode.rows) == 1 and decode.rows[0] <= _MOST_QUERIES
    return one_short_level and not decode.selection.use_nms


def _pair_queries(
    decode: Decode, ours: Outputs, theirs: Outputs, tolerance: Tolerance
) -> tuple[Outputs, Outputs]:
    """Return each run's rows beside the other's most similar ones, as two lists in one order.

    A query at the cut-off of the network's top-k may be in one run only. So the least similar
    pairs are left out, unless one of the two rows is confident.
    """
    our_best, their_best = (_scores(decode, run).max(axis=1) for run in (ours, theirs))
    moves = np.abs(ours[1][:, None] - theirs[1]) / _sides(ours[1])[:, None]
    distance = moves.max(axis=2) + np.abs(our_best[:, None] - their_best)
    rows = np.arange(len(distance))
    our_rows = np.concatenate([rows, distance.argmin(axis=0)])
    their_rows = np.concatenate([distance.argmin(axis=1), rows])
    confident = np.maximum(our_best[our_rows], their_best[their_rows]) > CONFIDENT
    apart = distance[our_rows, their_rows]
    # Confident pairs go first. Where all are confident, the last of them are the most alike.
    nearest_first = np.argsort(np.where(confident, -1 - apart, apart))
    kept = nearest_first[: len(our_rows) - int(len(our_rows) * tolerance.lone_rois)]
    return [x[our_rows[kept]] for x in ours], [x[their_rows[kept]] for x in theirs]


def _level_sums(decode: Decode, wanted: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Return (4, levels, columns). Outputs with no levels count as one."""
    starts = np.cumsum(decode.level_rows[:-1], dtype=int)
    if wanted.ndim == 1:
        wanted, found = wanted[:, None], found[:, None]
    levels = []
    for values, errors in zip(
        *(np.split(x, starts) for x in (wanted, found - wanted)), strict=True
    ):
        count = np.full(values.shape[1], len(values))
        squares = (np.einsum("ij,ij->j", x, x, dtype=np.float64) for x in (values, errors))
        levels.append([count, values.sum(axis=0, dtype=np.float64), *squares])
    return np.array(levels).swapaxes(0, 1)


def _moments(sums: np.ndarray) -> tuple[float, float, float]:
    """Return a block's standard deviation, and the root mean squares of its values and errors."""
    count, total, squares, errors = sums.reshape(4, -1).sum(axis=1)
    variance = max(squares / count - (total / count) ** 2, 0.0)
    return math.sqrt(variance), math.sqrt(squares / count), math.sqrt(errors / count)


def _score_change(
    decode: Decode, expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance
) -> Measure:
    """Find the largest change in one score that stands out from the noise."""
    worst = 0.0
    for ours, theirs in zip(expected, actual, strict=True):
        change = np.abs(_scores(decode, ours) - _scores(decode, theirs))
        if decode.scores == "logits":
            # Where logits spread widely, a small share of their spread is a large step in score.
            errors = np.abs(ours[0] - theirs[0])
            change[errors < _STANDS_OUT * np.sqrt(np.square(errors).mean())] = 0
        if decode.boxes == "roi_deltas":
            moved = 1 - pairwise_iou(ours[2], theirs[2]).diagonal()
            change -= _SCORE_PER_IOU * moved[:, None]
        if tolerance.hidden_anchors_may_move and decode.boxes == "finished":
            for row, label in np.argwhere(change > tolerance.score)[:_BEST_BOXES]:
                if all(_is_hidden(decode, run, row, label) for run in (ours, theirs)):
                    change[row, label] = 0
        worst = max(worst, float(change.max(initial=0)))
    return Measure("score", worst, tolerance.score, "the largest change in a score")


def _is_hidden(decode: Decode, outputs: Outputs, row: int, label: int) -> bool:
    """Whether a better box of its class overlaps a finished box enough for NMS to drop it."""
    values, corners = outputs[:2]
    better = corners[values[:, label] > values[row, label]]
    overlaps = pairwise_iou(corners[row][None], better) > decode.selection.iou_thr
    return decode.selection.use_nms and bool(overlaps.any())


def _shift(
    decode: Decode,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    geometry: Sequence[Geometry],
    tolerance: Tolerance,
) -> Measure:
    """Decode both runs' boxes at the reference's best scores. Noise cancels in their median."""
    decoder, subject = _unclipped(decode, 0.0, _BEST_BOXES), "the shift of its boxes, in pixels,"
    wanted_boxes, found_boxes = [], []
    for ours, theirs, (height, width, *_) in zip(expected, actual, geometry, strict=True):
        mixed = [
            wanted if name in (decode.tensors[0], "centerness") else found
            for name, wanted, found in zip(decode.tensors, ours, theirs, strict=True)
        ]
        before, after = (decoder.candidates(x, (height, width, 1, 1)).boxes for x in (ours, mixed))
        if before.shape != after.shape:  # A box has overflowed.
            return Measure("shift", np.inf, tolerance.shift, subject)
        wanted_boxes.append(before[:_BEST_BOXES])
        found_boxes.append(after[:_BEST_BOXES])
    before, after = np.concatenate(wanted_boxes), np.concatenate(found_boxes)
    if not len(before):
        return Measure("shift", 0.0, tolerance.shift, subject)
    # Deltas are shares of an anchor, so their rounding moves very large boxes further.
    half_side = float(np.median(before[:, 2:] - before[:, :2])) / 2
    limit = max(tolerance.shift, tolerance.rounding * half_side)
    return Measure("shift", median_shift(before, after), limit, subject)


def median_shift(before: np.ndarray, after: np.ndarray) -> float:
    """Return how far the centres of (N, 4) boxes have moved together, along x or y. N is not 0."""
    moves = after - before
    return float(np.abs(np.median(moves[:, :2] + moves[:, 2:], axis=0)).max()) / 2


def _class_order(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> Measure:
    """Each class's scores must follow the reference's for that class, and not for another."""
    step = expected[0][0].size // _MOST_VALUES + 1
    wanted, found = (
        np.concatenate([outputs[0][::step] for outputs in side], dtype=np.float64)
        for side in (expected, actual)
    )
    wanted -= wanted.mean(axis=0)
    found -= found.mean(axis=0)
    sizes = np.square(wanted).sum(axis=0)
    squares = np.square(found).sum(axis=0)[:, None] + sizes - 2 * found.T @ wanted
    # Classes that were never trained are all alike. The small terms make their ratios 1.
    distances = np.sqrt(squares.clip(0) + 1e-4 * sizes.max() + 1e-12)
    # A misplaced class has a better partner on both sides.
    ratios = distances.diagonal() / np.maximum(distances.min(axis=0), distances.min(axis=1))
    label = int(ratios.argmax())
    subject = (
        f"its scores for class {label} look like those for class {distances[label].argmin()}: "
        "the ratio of their errors"
    )
    return Measure("class", float(ratios[label]), 1 / _CLEARLY_NEARER, subject)


def _shared_loss(decode: Decode, ours: Outputs, theirs: Outputs, geometry: Geometry) -> float:
    """Return how much lower the other run scores an object that several of our RoIs have found."""
    mine = _unclipped(decode, CONFIDENT, _BEST_BOXES).candidates(ours, geometry)
    if len(mine.scores) < _WITNESSES:
        return 0.0
    agreeing = (pairwise_iou(mine.boxes, mine.boxes) > _SAME_OBJECT) & (
        mine.labels[:, None] == mine.labels
    )
    assured = np.sort(agreeing * mine.scores, axis=1)[:, -_WITNESSES]
    return float((assured - _best_nearby(decode, mine, theirs, geometry)).max(initial=0))


def _lone_loss(
    decode: Decode, pair: tuple[Outputs, Outputs], theirs: Outputs, geometry: Geometry
) -> float:
    """The same for an object of any one RoI that the other run has at nearly the same place."""
    wanted, found = pair[0][0], pair[1][0]
    mine = _unclipped(decode, CONFIDENT, _BEST_BOXES).candidates(pair[0], geometry)
    loss = (mine.scores - _best_nearby(decode, mine, theirs, geometry)).max(initial=0)
    # A partner that kept its score counts, wherever its box ends up.
    fall = (wanted - found)[wanted > CONFIDENT].max(initial=0)
    return float(min(loss, fall))


def _best_nearby(
    decode: Decode, mine: Candidates, theirs: Outputs, geometry: Geometry
) -> np.ndarray:
    """Return the other run's best score at each of our candidates' place and class."""
    others = _unclipped(decode, 0.0, None).candidates(theirs, geometry)
    best = np.zeros_like(mine.scores)
    for label in np.unique(mine.labels):
        rows, alike = mine.labels == label, others.labels == label
        near = pairwise_iou(mine.boxes[rows], others.boxes[alike]) > _NEARBY
        best[rows] = (near * others.scores[alike]).max(axis=1, initial=0)
    return best


def _lone_rois(
    ours: Sequence[Outputs], theirs: Sequence[Outputs], tolerance: Tolerance
) -> Iterator[Measure]:
    """Measure the share of our RoIs with no partner, in all and by size: a level has one size."""
    partnered, sides = [], []
    for mine, others in zip(ours, theirs, strict=True):
        rois = _real_rows(mine)[2]
        rois = rois[: len(rois) // 2]  # They are best first, and the rest are near the cut-off.
        iou = _roi_iou(rois, _real_rows(others)[2]).max(axis=1, initial=0)
        partnered.append(iou >= tolerance.roi_iou)
        sides.append(np.sqrt((rois[:, 2:] - rois[:, :2]).prod(axis=1)))
    lone, octaves = ~np.concatenate(partnered), np.log2(np.concatenate(sides)).round()
    groups = {f" of about {2**k:g} pixels": lone[octaves == k] for k in np.unique(octaves)}
    for size, group in {"": lone, **groups}.items():
        if len(group):
            limit = tolerance.lone_rois + _SPARE_ROIS / len(group)
            subject = f"the share of the proposals{size} that only one of the two makes"
            yield Measure("lone", float(group.mean()), limit, subject)


def _roi_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoUs of RoIs with a margin: rounding moves a sliver as far as a whole box."""
    grow = np.array([-1, -1, 1, 1], np.float32) * _ROI_MARGIN
    return pairwise_iou(first + grow, second + grow)


def _real_rows(outputs: Outputs) -> list[np.ndarray]:
    """Drop the rows that only pad the proposals, and RoIs with no area."""
    probs, _, rois = outputs
    real = probs.any(axis=1) & (rois[:, 2:] > rois[:, :2]).all(axis=1)
    return [x[real] for x in outputs]


def _pair_rows(ours: Outputs, theirs: Outputs, tolerance: Tolerance) -> tuple[Outputs, Outputs]:
    """Return both runs' rows for the RoIs that both have, in one order."""
    ours, theirs = _real_rows(ours), _real_rows(theirs)
    if not (len(ours[0]) and len(theirs[0])):
        return [x[:0] for x in ours], [x[:0] for x in theirs]
    iou = _roi_iou(ours[2], theirs[2])
    paired = iou.max(axis=1) >= max(tolerance.roi_iou, _SAME_FEATURES)
    return [x[paired] for x in ours], [x[iou.argmax(axis=1)[paired]] for x in theirs]


def _without_jumps(ours: Outputs, theirs: Outputs) -> tuple[Outputs, Outputs]:
    errors = np.abs(ours[1] - theirs[1]).max(axis=1, initial=0)
    kept = np.argsort(errors)[: int(len(errors) * (1 - _JUMPING_ROIS))]
    return [x[kept] for x in ours], [x[kept] for x in theirs]


def _distance(decode: Decode, ours: Outputs, theirs: Outputs) -> float:
    if _has_queries(decode):  # Sorted scores do not depend on the rows' order.
        return float(np.abs(np.sort(ours[0], axis=0) - np.sort(theirs[0], axis=0)).mean())
    if decode.boxes != "roi_deltas":
        return float(np.abs(ours[0] - theirs[0]).mean())
    rois, others = _real_rows(ours)[2], _real_rows(theirs)[2]
    return float(1 - pairwise_iou(rois, others).max(axis=1, initial=0).mean()) if len(rois) else 0.0


def _scores(decode: Decode, outputs: Outputs) -> np.ndarray:
    if decode.scores == "probabilities":
        return outputs[0]
    return 0.5 + 0.5 * np.tanh(0.5 * outputs[0])  # A sigmoid that cannot overflow.


def _unclipped(decode: Decode, score_thr: float, nms_pre: int | None) -> Postprocessor:
    """Return a decoder whose choice of candidates depends on the scores alone."""
    selection = replace(decode.selection, score_thr=score_thr, nms_pre=nms_pre, min_size=None)
    return Postprocessor(replace(decode, selection=selection, clip="never"))
