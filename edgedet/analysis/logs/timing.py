"""How long a run's iterations took."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, pstdev

from edgedet.analysis.log_reader import Log
from edgedet.errors import EdgedetError


@dataclass(frozen=True)
class TrainTime:
    """Seconds for one iteration."""

    by_epoch: dict[int, float]
    mean: float
    std_over_epochs: float


def train_time(log: Log, *, include_outliers: bool = False) -> TrainTime:
    """Average the logged times.

    An epoch's first row includes starting the loader. It is left out, unless `include_outliers`
    is set or no epoch has a second row.
    """
    times = defaultdict(list)
    for point in log.train:
        if point.values.get("time", -1) >= 0:
            times[1 if point.epoch is None else point.epoch].append(point.values["time"])
    if not times:
        raise EdgedetError(f'{log.path} has no training row with a "time". Give a training log.')
    later = {epoch: values[1:] for epoch, values in times.items() if values[1:]}
    kept = later if later and not include_outliers else times
    by_epoch = {epoch: fmean(values) for epoch, values in kept.items()}
    mean = fmean(value for values in kept.values() for value in values)
    return TrainTime(by_epoch, mean, pstdev(by_epoch.values()))
