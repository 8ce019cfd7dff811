"""Decides which box continues which track."""

from __future__ import annotations

import lap
import numpy as np

from edgedet.boxes import pairwise_iou
from edgedet.tracking.motion import box_sizes

# Errors follow Student's t with this many degrees of freedom. Its long tails forgive one wild
# coordinate, as when a box is cut by the frame's edge or its object is half hidden.
_FREEDOM = 4.0
_GATE = 5.0  # Standard deviations of the centre, beyond which a pair is not looked at.
_NEAR = 0.5  # Box sizes, within which it always is.
_EVIDENCE = 0.0  # The log odds that a box belongs to some track, before place and size are known.
_LEAP = 4.0  # Box sizes: the furthest that a track with no velocity yet is followed.
_LEAP_RESIZE = 0.3  # And the most that the logarithm of its width or height may change.
_PATH_MISS = 0.5  # Box sizes by which an earlier box may lie off a track's path,
_PATH_DRIFT = 0.1  # plus this share of the way back to it.
_SAME_OBJECT_IOU = 0.6  # A box that overlaps a tracked or better one this much starts no track.
_PART_COVER = 0.5  # One with this share of its area in a better one may be a part of that object,
_PART_IOU = 0.1  # unless it is far smaller.
_PART_SCORE = 0.3  # It starts a track only from this share of the way from the threshold to 1.


def likely_pairs(
    expected: np.ndarray, spread: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tracks and boxes that are near each other, and each pair's log odds, all (P,).

    Args:
        expected, spread: (4, T) coordinates of the tracks, and their standard deviations.
        seen: (4, N) coordinates of the boxes.
    """
    sizes = box_sizes(expected)
    tracks, boxes = _within(expected, seen, np.maximum(spread[0] * _GATE, _NEAR) * sizes)
    # A track that could be anywhere is less likely to be at any one place.
    prior = _EVIDENCE - np.log(spread.prod(axis=0))
    scale = spread * _FREEDOM**0.5
    scale[:2] *= sizes
    errors = (seen.take(boxes, axis=1) - expected.take(tracks, axis=1)) / scale.take(tracks, axis=1)
    surprise = np.log((1 + errors * errors).prod(axis=0)) * ((_FREEDOM + 1) / 2)
    return tracks, boxes, prior[tracks] - surprise


def leaping_pairs(first: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `likely_pairs`, for objects so fast that their second box is far from their `first`."""
    reach = box_sizes(first) * _LEAP
    tracks, boxes = _within(first, seen, reach)
    change = np.abs(seen[:, boxes] - first[:, tracks])
    nearness = 1 - np.hypot(change[0], change[1]) / reach[tracks]
    return tracks, boxes, np.where(change[2:].max(axis=0) < _LEAP_RESIZE, nearness, 0)


def lies_on_path(
    now: np.ndarray, velocity: np.ndarray, earlier: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    """Return (N,) whether boxes are where a track would have been when they were seen.

    Args:
        now, velocity: (4, 1) the track's coordinates, and their change in a second.
        earlier, seconds: (4, N) coordinates of the boxes, and (N,) how long ago each was seen.
    """
    way = velocity[:2] * seconds
    miss = np.hypot(*(now[:2] - way - earlier[:2]))
    near = miss < _PATH_MISS * box_sizes(now) + _PATH_DRIFT * np.hypot(*way)
    return near & (np.abs(earlier[2:] - now[2:]).max(axis=0) < _LEAP_RESIZE)


def assign(
    tracks: np.ndarray, boxes: np.ndarray, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tracks and boxes of the pairs, with none used twice, that gain the most in all.

    Args:
        tracks, boxes, gains: (P,) candidates, in the order of `tracks`. Only gains above 0 count.
    """
    worthwhile = gains > 0
    tracks, boxes, gains = tracks[worthwhile], boxes[worthwhile], gains[worthwhile]
    if len(gains) < 2:
        return tracks, boxes
    side = max(tracks[-1], boxes.max()) + 1
    costs = np.zeros((side, side))  # A cost of 0 stands for no match.
    costs[tracks, boxes] = -gains
    box_of_track, _ = lap.lapjv(costs, return_cost=False)
    chosen = box_of_track[tracks] == boxes
    return tracks[chosen], boxes[chosen]


def without_duplicates(
    spare: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    thresholds: np.ndarray,
    *,
    tracked: np.ndarray,
) -> np.ndarray:
    """Return the `spare` boxes that are not a second box on an object.

    NMS works within a class, so one vehicle may come as a car and as a truck. It also leaves weak
    boxes on parts of an object, such as a person's legs.

    Args:
        spare, thresholds: (S,) indices of boxes that have no track, and their score thresholds.
        boxes, scores, tracked: (N, 4), (N,) and (N,), of all boxes.
    """
    own = scores[spare, None]
    better = (scores > own) | ((scores == own) & (np.arange(len(boxes)) < spare[:, None]))
    iou = pairwise_iou(boxes[spare], boxes)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    shared_area = iou * (areas[spare, None] + areas) / (1 + iou)
    same_object = (iou > _SAME_OBJECT_IOU) & (tracked | better)
    part = (shared_area > _PART_COVER * areas[spare, None]) & (iou > _PART_IOU) & better
    doubtful = scores[spare] < thresholds + _PART_SCORE * (1 - thresholds)
    return spare[~(same_object.any(axis=1) | (part.any(axis=1) & doubtful))]


def _within(
    expected: np.ndarray, seen: np.ndarray, reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs whose centres are at most the track's (T,) `reach` apart in x and in y."""
    low = (expected[:2] - reach).astype(np.float32)[:, :, None]
    high = (expected[:2] + reach).astype(np.float32)[:, :, None]
    centres = seen[:2].astype(np.float32, order="C")[:, None]
    near = (centres >= low) & (centres <= high)
    return np.divmod((near[0] & near[1]).ravel().nonzero()[0], max(seen.shape[1], 1))
