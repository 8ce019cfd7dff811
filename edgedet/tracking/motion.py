"""Where each track is expected next: Kalman filters in continuous time, for all tracks at once.

A box is four coordinates: its centre's x and y, and the logarithms of its width and height. Each
has a value and a velocity, and a filter of its own, so no matrix is inverted. Variances are in
box sizes, so one set of constants serves every resolution and distance.
"""

from __future__ import annotations

import numpy as np


def _variances(*, centre: float, size: float) -> np.ndarray:
    """Return the (4, 1) squares of these standard deviations."""
    return np.array([[centre], [centre], [size], [size]]) ** 2


_JITTER = _variances(centre=0.05, size=0.05)  # A detector's error, in a box that it is sure of.
_DOUBT = 2.0  # At a score of 0, the jitter's variance is greater by this many times itself.
_WANDER = _variances(centre=0.1, size=0.15)  # Movement that no velocity explains, in a second.
_ACCELERATION = _variances(centre=0.3, size=0.05)  # The change of velocity in a second.
_FIRST_VELOCITY = _variances(centre=1.5, size=0.1)  # Of a new track, in a second.
_CAMERA_WITNESSES = 4  # The fewest tracks whose errors say anything of the camera.
_CAMERA_SHIFT = 0.05  # Box sizes. A smaller shared error may be jitter.
_LOOSENING = 4.0  # Times the jitter's variance.
_ANY_VELOCITY = 1e4  # A variance so large that the next box alone sets the velocity.

# The parts of the state. Each is (4, tracks).
_VALUE, _VELOCITY, _VALUE_VARIANCE, _COVARIANCE, _VELOCITY_VARIANCE = range(5)


def to_coordinates(boxes: np.ndarray) -> np.ndarray:
    """Return the (4, N) float64 coordinates of (N, 4) xyxy boxes, which must have an area."""
    corners = boxes.T.astype(np.float64)
    return np.concatenate([(corners[:2] + corners[2:]) * 0.5, np.log(corners[2:] - corners[:2])])


def to_boxes(coordinates: np.ndarray) -> np.ndarray:
    """Return the (N, 4) float32 xyxy boxes of (4, N) coordinates."""
    centre, half = coordinates[:2], np.exp(coordinates[2:]) * 0.5
    return np.concatenate([centre - half, centre + half]).T.astype(np.float32, order="C")


def box_sizes(coordinates: np.ndarray) -> np.ndarray:
    """Return (N,) sizes in pixels: the geometric means of width and height."""
    return np.exp((coordinates[2] + coordinates[3]) * 0.5)


class Motion:
    """The filters of T tracks. `tracks` arguments are (N,) indices into them."""

    def __init__(self) -> None:
        self._state = np.empty((5, 4, 0))

    @property
    def coordinates(self) -> np.ndarray:
        """(4, T): the best estimate of each track's box."""
        return self._state[_VALUE]

    @property
    def velocities(self) -> np.ndarray:
        """(4, T): how much `coordinates` change in a second."""
        return self._state[_VELOCITY]

    def spread(self) -> np.ndarray:
        """Return the (4, T) standard deviations of the next box around `coordinates`."""
        return np.sqrt(self._state[_VALUE_VARIANCE] + _JITTER)

    def predict(self, seconds: float) -> None:
        """Move all tracks on. Two short steps give the same as one long one."""
        value, velocity, value_variance, covariance, velocity_variance = self._state
        value += velocity * seconds
        carried = velocity_variance * seconds
        noise = _WANDER * seconds + _ACCELERATION * (seconds**3 / 3)
        value_variance += (2 * covariance + carried) * seconds + noise
        covariance += carried + _ACCELERATION * (seconds**2 / 2)
        velocity_variance += _ACCELERATION * seconds

    def correct(self, tracks: np.ndarray, seen: np.ndarray, scores: np.ndarray) -> None:
        """Take in the (4, N) coordinates `seen`. Those with low (N,) `scores` count for less."""
        state = self._state.take(tracks, axis=2)
        total_variance = state[_VALUE_VARIANCE] + _JITTER * (1 + _DOUBT - _DOUBT * scores)
        gains = state[_VALUE_VARIANCE : _COVARIANCE + 1] / total_variance  # Of value and velocity.
        state[: _VELOCITY + 1] += gains * (seen - state[_VALUE])
        state[_VELOCITY_VARIANCE] -= gains[1] * state[_COVARIANCE]
        state[_VALUE_VARIANCE : _COVARIANCE + 1] *= 1 - gains[0]
        self._state[:, :, tracks] = state

    def follow_camera(self, tracks: np.ndarray, seen: np.ndarray) -> None:
        """Move all tracks, also unseen ones, by an error that most of `tracks` share.

        A camera that pans or shakes moves all boxes at once. A fixed one gives errors that differ.
        """
        count = len(tracks)
        if count < _CAMERA_WITNESSES:
            return
        centres = self._state[_VALUE, :2]
        errors = np.sort(seen[:2] - centres.take(tracks, axis=1), axis=1)
        least = _CAMERA_SHIFT * box_sizes(seen).sum() / count
        quarter = count // 4
        for centre, error in zip(centres, errors, strict=True):
            if error[quarter] > least or error[-1 - quarter] < -least:
                centre += np.median(error)

    def loosen(self, tracks: np.ndarray) -> None:
        """Trust the next box more than the past, for tracks that did something unforeseen."""
        self._state[_VALUE_VARIANCE][:, tracks] += _JITTER * _LOOSENING

    def forget_velocity(self, tracks: np.ndarray, seconds: np.ndarray) -> None:
        """Allow any speed to tracks whose only box was seen (N,) `seconds` ago."""
        self._state[_VALUE_VARIANCE, :2, tracks] += (_ANY_VELOCITY * seconds**2)[:, None]
        self._state[_COVARIANCE, :2, tracks] += (_ANY_VELOCITY * seconds)[:, None]
        self._state[_VELOCITY_VARIANCE, :2, tracks] += _ANY_VELOCITY

    def add(self, seen: np.ndarray) -> None:
        """Append a track for each of the (4, N) coordinates `seen`."""
        new = np.zeros((5, *seen.shape))
        new[_VALUE] = seen
        new[_VALUE_VARIANCE] = _JITTER
        new[_VELOCITY_VARIANCE] = _FIRST_VELOCITY
        self._state = np.concatenate([self._state, new], axis=2)

    def keep(self, mask: np.ndarray) -> None:
        """Drop the tracks where the (T,) `mask` is false."""
        self._state = self._state.compress(mask, axis=2)
