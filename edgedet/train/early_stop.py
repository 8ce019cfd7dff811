"""When a run ends before its schedule does, by the rule of MMEngine's EarlyStoppingHook."""

from __future__ import annotations

import math
from collections.abc import Sequence

from edgedet.config.training import EarlyStopping


def reason_to_stop(rule: EarlyStopping, validations: Sequence[dict[str, float]]) -> str | None:
    """Say why training should end after these summaries, oldest first, or return None."""
    sign = -1 if rule.rule == "less" else 1  # So that more is always better.
    best, waited = -math.inf, 0
    for summary in validations:
        score = summary[rule.metric]
        if rule.stopping_threshold is not None and sign * score > sign * rule.stopping_threshold:
            return f"{rule.metric} has passed {rule.stopping_threshold:g}"
        if sign * score >= best + rule.min_delta:
            best, waited = sign * score, 0
        else:
            waited += 1
    if waited >= max(rule.patience, 1):
        return f"{rule.metric} has not improved by {rule.min_delta:g} in {waited} validations"
    return None
