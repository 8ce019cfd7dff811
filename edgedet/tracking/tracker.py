"""Gives each object an id that it keeps from frame to frame."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from numbers import Real

import numpy as np

from edgedet.box_filter import BoxFilter, Thresholds, read_thresholds
from edgedet.boxes import pairwise_iou
from edgedet.detections import NO_ID, Detections
from edgedet.errors import EdgedetError
from edgedet.tracking.matching import (
    assign,
    leaping_pairs,
    lies_on_path,
    likely_pairs,
    without_duplicates,
)
from edgedet.tracking.motion import Motion, to_boxes, to_coordinates

DEFAULT_SCORE_THR = 0.5
DEFAULT_LOST_AFTER = 1.5  # Seconds.
_LOW_SCORE = 0.1  # Boxes from here up may continue a track,
_LOW_SHARE = 0.5  # or from this share of the threshold, if that is lower.
_SCORE_WEIGHT = 5.0  # The log odds of a match rise by this times the logarithm of the score,
_LEAST_TRUST = 0.25  # which counts as no less than this share of a sure one.
_WEAK_BOX = 1.5  # They fall by this for a box below the threshold,
_OTHER_CLASS = 3.0  # for a box of another class,
_UNCONFIRMED = 2.0  # and for a track that may be a false alarm.
_OVERLAP = 0.3  # The IoU at which a box goes to a free track and starts no new one,
_RECENT_S = 0.6  # if the track was seen this recently,
_TOUCHING = 0.1  # and no other track has even this IoU with the box.
_SPARSE_S = (
    0.25  # With frames this far apart, a weak box too goes to a lone track that it overlaps.
)
_CONFIRMING_HITS = 2
_UNCONFIRMED_MISSES = 3  # Frames in a row that end a track which has no id yet.
_SLOW_SOURCE_FRAMES = 2.5  # However slow the source, a track outlives one missed frame.

_TRACK = np.dtype(
    [
        ("id", np.int64),  # NO_ID until it is confirmed.
        ("label", np.int64),  # The class that most of its boxes had.
        ("hits", np.int64),  # How many boxes it has had.
        ("hits_needed", np.int64),
        ("last_time", np.float64),
        ("last_frame", np.int64),
        ("first_box", np.float32, 4),
    ]
)


@dataclass(frozen=True, kw_only=True, eq=False)
class TrackedFrame:
    """All that one frame did to the tracks. N confirmed tracks were seen in it."""

    detections: Detections  # Their smoothed boxes, majority classes and ids.
    rows: np.ndarray  # (N,) rising: where each is in the frame's own detections.
    first_boxes: np.ndarray  # (N, 4): where each track began, before it had an id.
    ended: tuple[int, ...]  # The ids that were given up. They never come back.


class Tracker:
    """Follows the objects of one source. It needs only boxes, so it serves any detector.

        tracker = Tracker(score_thr=detector.spec.threshold)
        for frame, found in detector.stream("clip.mp4"):
            print(tracker.update(found, frame.time).ids)

    Args:
        score_thr: The score from which a box may start a track, also by class as in `Detector`.
            Boxes below it continue tracks, so do not take them out first.
        lost_after: Seconds for which a track that is not seen is still looked for.
        first_id: Ids count up from here.
    """

    def __init__(
        self,
        *,
        score_thr: Thresholds = DEFAULT_SCORE_THR,
        lost_after: float = DEFAULT_LOST_AFTER,
        first_id: int = 1,
    ) -> None:
        if not (isinstance(lost_after, (float, Real)) and 0 < lost_after < math.inf):
            raise EdgedetError(f"lost_after must be seconds above 0, not {lost_after!r}.")
        if not (isinstance(first_id, int) and first_id >= 0):
            raise EdgedetError(f"first_id must be a whole number from 0 up, not {first_id!r}.")
        self.next_id = first_id
        self._score_thr = read_thresholds(score_thr)
        self._lost_after = lost_after
        self._classes: tuple[str, ...] = ()
        self._thresholds = self._floors = np.empty(0, np.float32)  # By label.
        self._tracks = np.empty(0, _TRACK)
        self._motion = Motion()
        self._strays = np.empty(0, _TRACK)  # Recent tracks that ended with one box and no id.
        # By id, the boxes that a track had of classes other than its own. Most have none.
        self._other_votes: dict[int, Counter[int]] = {}
        self._frame = 0
        self._time = -math.inf
        self._interval = math.inf  # Between the last two frames.

    def __len__(self) -> int:
        """Return how many tracks it holds, seen or not, confirmed or not."""
        return len(self._tracks)

    def update(self, found: Detections, time: float) -> Detections:
        """Take the next frame's boxes, and return those that belong to confirmed tracks.

        Args:
            found: All boxes of the frame, also if there are none.
            time: The frame's time in seconds. Gaps may have any length.

        Returns:
            Boxes in the order of `found`, smoothed, with `ids` and their tracks' majority classes.

        Raises:
            EdgedetError: If `time` is before the last frame's.
        """
        return self.step(found, time).detections

    def step(self, found: Detections, time: float) -> TrackedFrame:
        """Like `update`, with what counting needs too."""
        if not isinstance(found, Detections):
            raise EdgedetError(
                f"The tracker takes Detections, not a {type(found).__name__}. "
                "Make them with edgedet.Detections(boxes, scores, labels, classes)."
            )
        self._require_time(time)
        labels = self._own_labels(found)
        ended = self._advance(float(time))

        sides = found.boxes[:, 2:] - found.boxes[:, :2]
        has_area = (sides > 0) & (sides < np.inf)  # False for NaN too.
        usable = has_area[:, 0] & has_area[:, 1] & (found.scores >= self._floors[labels])
        rows = usable.nonzero()[0]
        boxes, scores, labels = found.boxes.take(rows, axis=0), found.scores[rows], labels[rows]
        track_of_box = self._follow(boxes, np.minimum(scores, 1), labels)

        matched = (track_of_box >= 0).nonzero()[0]
        matched = matched[self._tracks["id"][track_of_box[matched]] != NO_ID]
        rows, tracks = rows[matched], track_of_box[matched]
        records = self._tracks.take(tracks)
        detections = Detections(
            to_boxes(self._motion.coordinates.take(tracks, axis=1)),
            found.scores[rows],
            records["label"].astype(np.int32),
            self._classes,
            records["id"].copy(),
        )
        return TrackedFrame(
            detections=detections, rows=rows, first_boxes=records["first_box"], ended=ended
        )

    @property
    def _patience(self) -> float:
        """The seconds for which a track that is not seen is kept."""
        return max(self._lost_after, self._interval * _SLOW_SOURCE_FRAMES)

    def _require_time(self, time: float) -> None:
        if not (isinstance(time, (float, Real)) and math.isfinite(time)):
            raise EdgedetError(f"The time must be a number of seconds, not {time!r}.")
        if time < self._time:
            raise EdgedetError(
                f"The time went back from {self._time:g} s to {time:g} s. "
                "Give frames in order, and use one Tracker for each source."
            )

    def _own_labels(self, found: Detections) -> np.ndarray:
        """Return the labels as indices into all the class names that were seen so far."""
        if found.classes == self._classes:
            return found.labels
        if self._classes:
            found = Detections([], [], [], self._classes) + found
        if found.classes != self._classes:
            self._thresholds = BoxFilter(
                found.classes, score_thr=self._score_thr, default=DEFAULT_SCORE_THR
            ).thresholds
            self._floors = lowest_useful_score(self._thresholds)
            self._classes = found.classes
        return found.labels

    def _advance(self, time: float) -> tuple[int, ...]:
        """Move on to a frame at `time`. Return the ids of the tracks that are lost by then."""
        tracks = self._tracks
        patience = self._patience
        lost = tracks["last_time"] < time - patience
        lost |= (tracks["id"] == NO_ID) & (
            tracks["last_frame"] <= self._frame - _UNCONFIRMED_MISSES
        )
        ended: tuple[int, ...] = ()
        if lost.any():
            ended = tuple(id_ for id_ in tracks["id"][lost].tolist() if id_ != NO_ID)
            for id_ in ended:
                self._other_votes.pop(id_, None)
            strays = tracks.compress(lost & (tracks["id"] == NO_ID) & (tracks["hits"] == 1))
            if len(strays):
                recent = self._strays["last_time"] >= time - patience
                self._strays = np.concatenate([self._strays.compress(recent), strays], dtype=_TRACK)
            self._tracks = tracks.compress(~lost)
            self._motion.keep(~lost)
        if self._frame:
            elapsed = time - self._time
            self._motion.predict(elapsed)
            if elapsed:  # One long pause, as for a reconnect, does not make a source slow.
                self._interval = min(elapsed, 2 * self._interval)
        self._frame += 1
        self._time = time
        return ended

    def _follow(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Continue and start tracks with these N boxes. Return each one's track, or -1."""
        seen = to_coordinates(boxes)
        strong = scores >= self._thresholds[labels]
        track_of_box = np.full(len(boxes), -1)
        tracks, matched = self._match(seen, scores, labels, strong)
        track_of_box[matched] = tracks

        spare = (strong & (track_of_box < 0)).nonzero()[0]
        if len(spare):
            # A weak box, often a part of the object, gives its track up to a strong one.
            held = tracks[strong[matched]]
            tracks, late = self._match_overlaps(seen[:, spare], labels[spare], held)
            for track, box in zip(tracks.tolist(), spare[late].tolist(), strict=True):
                track_of_box[track_of_box == track] = -1
                track_of_box[box] = track
            spare = spare[track_of_box[spare] < 0]
        if len(spare):
            thresholds = self._thresholds[labels[spare]]
            spare = without_duplicates(spare, boxes, scores, thresholds, tracked=track_of_box >= 0)
        if len(spare):
            held = track_of_box[track_of_box >= 0]
            tracks, late = self._match_leaps(seen[:, spare], labels[spare], held)
            track_of_box[spare[late]] = tracks
            spare = spare[track_of_box[spare] < 0]
        if self._interval >= _SPARSE_S:
            weak = (~strong & (track_of_box < 0)).nonzero()[0]
            unconfirmed = (self._tracks["id"] == NO_ID).nonzero()[0]
            held = np.concatenate([track_of_box[track_of_box >= 0], unconfirmed])
            tracks, late = self._match_overlaps(seen[:, weak], labels[weak], held)
            track_of_box[weak[late]] = tracks

        matched = (track_of_box >= 0).nonzero()[0]
        tracks = track_of_box[matched]
        continued = seen.take(matched, axis=1)
        self._motion.follow_camera(tracks, continued)
        self._motion.correct(tracks, continued, scores[matched])
        self._tracks["hits"][tracks] += 1
        self._tracks["last_time"][tracks] = self._time
        self._tracks["last_frame"][tracks] = self._frame
        if len(spare):
            track_of_box[spare] = len(self._tracks) + np.arange(len(spare))
            self._start(boxes[spare], seen[:, spare], labels[spare])
        self._confirm()
        self._vote(tracks, labels[matched])
        return track_of_box

    def _match(
        self, seen: np.ndarray, scores: np.ndarray, labels: np.ndarray, strong: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the tracks and boxes that go together, in one assignment for all scores."""
        tracks, boxes, odds = likely_pairs(self._motion.coordinates, self._motion.spread(), seen)
        unconfirmed = (self._tracks["id"] == NO_ID)[tracks]
        weak = ~strong[boxes]
        # Models differ in how high they score, so a score is taken against the threshold.
        sure_score = np.clip(2 * self._thresholds[labels], 1e-6, 1)
        odds += np.log((scores / sure_score).clip(_LEAST_TRUST, 1))[boxes] * _SCORE_WEIGHT
        odds -= weak * _WEAK_BOX + unconfirmed * _UNCONFIRMED
        odds -= (self._tracks["label"][tracks] != labels[boxes]) * _OTHER_CLASS
        odds[weak & unconfirmed] = 0
        return assign(tracks, boxes, odds)

    def _match_overlaps(
        self, seen: np.ndarray, labels: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pair left-over boxes with the tracks that they overlap, other than the `held` ones.

        An object that turns or stoops defies its filter, but is likelier than a new one just there.
        In a crowd that does not hold.
        """
        overlaps = pairwise_iou(to_boxes(self._motion.coordinates), to_boxes(seen))
        alone = (overlaps > _TOUCHING).sum(axis=0) == 1
        just_seen = self._tracks["last_frame"] == self._frame - 1
        recent = just_seen | (self._tracks["last_time"] >= self._time - _RECENT_S)
        recent[held] = False
        same_class = self._tracks["label"][:, None] == labels
        tracks, boxes = ((overlaps > _OVERLAP) & alone & recent[:, None] & same_class).nonzero()
        tracks, boxes = assign(tracks, boxes, overlaps[tracks, boxes])
        self._motion.loosen(tracks)
        return tracks, boxes

    def _match_leaps(
        self, seen: np.ndarray, labels: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pair left-over boxes with left-over tracks that have no velocity to predict from."""
        records = self._tracks
        recent = records["last_frame"] >= self._frame - _UNCONFIRMED_MISSES
        recent[held] = False
        young = (recent & (records["hits"] == 1)).nonzero()[0]
        if not len(young):
            return young, young
        tracks, boxes, gains = leaping_pairs(self._motion.coordinates[:, young], seen)
        gains[records["label"][young[tracks]] != labels[boxes]] = 0
        tracks, boxes = assign(tracks, boxes, gains)
        tracks = young[tracks]
        self._motion.forget_velocity(tracks, self._time - records["last_time"][tracks])
        records["hits_needed"][tracks] += 1  # Any two boxes make a straight line. Three may not.
        return tracks, boxes

    def _start(self, boxes: np.ndarray, seen: np.ndarray, labels: np.ndarray) -> None:
        count = len(self._tracks)
        grown = np.empty(count + len(boxes), _TRACK)
        grown[:count] = self._tracks
        new = grown[count:]
        new["id"], new["label"], new["first_box"] = NO_ID, labels, boxes
        new["hits"], new["last_time"], new["last_frame"] = 1, self._time, self._frame
        # What is there at the start did not appear from nowhere, as a false alarm does.
        new["hits_needed"] = 1 if self._frame == 1 else _CONFIRMING_HITS
        self._tracks = grown
        self._motion.add(seen)

    def _confirm(self) -> None:
        tracks = self._tracks
        due = ((tracks["id"] == NO_ID) & (tracks["hits"] >= tracks["hits_needed"])).nonzero()[0]
        if len(due):
            tracks["id"][due] = self.next_id + np.arange(len(due))
            self.next_id += len(due)
            if len(self._strays):
                self._adopt_strays(due)

    def _adopt_strays(self, tracks: np.ndarray) -> None:
        """Let new tracks begin at an earlier, lone box on their path.

        An object that was seen once and then missed for some frames may have passed a line since.
        """
        strays, motion = self._strays, self._motion
        earlier, seconds = to_coordinates(strays["first_box"]), self._time - strays["last_time"]
        free = seconds <= self._patience
        for track in tracks.tolist():
            now, velocity = motion.coordinates[:, [track]], motion.velocities[:, [track]]
            fits = free & (strays["label"] == self._tracks["label"][track])
            fits &= lies_on_path(now, velocity, earlier, seconds)
            if fits.any():
                oldest = fits.argmax()
                self._tracks["first_box"][track] = strays["first_box"][oldest]
                free[oldest] = False
        self._strays = strays.compress(free)

    def _vote(self, tracks: np.ndarray, labels: np.ndarray) -> None:
        """Count the boxes that disagree with their track's class, and follow the majority."""
        for index in (self._tracks["label"][tracks] != labels).nonzero()[0].tolist():
            track, label = self._tracks[tracks[index]], int(labels[index])
            if track["id"] == NO_ID:
                continue
            votes = self._other_votes.setdefault(int(track["id"]), Counter())
            votes[label] += 1
            own_votes = int(track["hits"]) - votes.total()
            if votes[label] > own_votes:
                del votes[label]
                votes[int(track["label"])] = own_votes
                track["label"] = label


def lowest_useful_score(thresholds: np.ndarray | float) -> np.ndarray:
    """Return the scores from which boxes continue the tracks that start at `thresholds`."""
    return np.minimum(thresholds * _LOW_SHARE, _LOW_SCORE)
