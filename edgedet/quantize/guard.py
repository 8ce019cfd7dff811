"""Keeps the fewest layers in FP16 with which a model meets its accuracy budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.quantize.accuracy import Accuracy
from edgedet.quantize.placement import QuantizableLayer, Recipe, int8_share

_LEAST_INT8 = 0.5  # Of the multiply-adds. Below this, INT8 is hardly faster than FP16.
_USUAL_INT8 = 0.85  # Only a measured loss takes a model below this.
_LAYER_COST = 0.005  # What leaving INT8 and returning costs, as a share of the multiply-adds.
_STANDARD_ERRORS = 2  # How far chance alone may move a measured drop.
_STEP_GROWTH = 0.4  # Each step of the search is this share of the way that it has come.


def meet_budget(
    recipe: Recipe,
    layers: list[QuantizableLayer],
    max_drop: float,
    measure: Callable[[Recipe], Accuracy],
    sensitivity: Callable[[], dict[str, float]],
) -> tuple[Recipe, Accuracy]:
    """Return the recipe with its `fp16_layers` chosen, and its accuracy.

    Args:
        recipe: One that has every layer in INT8.
        max_drop: The budget, in points of 100.
        measure: Gives a recipe's accuracy. It is slow, so it is called as seldom as can be.
        sensitivity: Gives the harm that quantizing each layer does, by name, in any unit. It is
            called only if all-INT8 falls short.

    Raises:
        EdgedetError: If the budget is not met with half the multiply-adds in FP16.
    """
    results = {0: measure(recipe)}  # By the number of layers in FP16.
    noise = _STANDARD_ERRORS * results[0].error
    if results[0].meets(max_drop) and noise <= max_drop:
        return recipe, results[0]
    harm, total_macs = sensitivity(), sum(layer.macs for layer in layers)

    def harm_per_cost(layer: QuantizableLayer) -> float:
        return harm[layer.name] / (layer.macs / total_macs + _LAYER_COST)

    ranked = sorted(filter(recipe.covers, layers), key=harm_per_cost, reverse=True)

    def with_fp16(count: int) -> Recipe:
        return replace(recipe, fp16_layers=tuple(layer.name for layer in ranked[:count]))

    def meets(count: int) -> bool:
        if count not in results:
            results[count] = measure(with_fp16(count))
        return results[count].meets(max_drop)

    shares = [int8_share(layers, with_fp16(count + 1)) for count in range(len(ranked))]
    usual = sum(share >= _USUAL_INT8 for share in shares)
    most = sum(share >= _LEAST_INT8 for share in shares)
    harms = [harm[layer.name] for layer in ranked]
    first = min(_count_to_quieten(harms, noise, max_drop), usual)

    count = _fewest(meets, first, usual)
    if count is None:  # Those misses may have been chance too.
        count = next(filter(meets, reversed(range(first))), None)
    if count is None:
        count = _fewest(meets, usual + 1, most)
    if count is None:
        raise EdgedetError(
            f"INT8 cannot meet --max-drop {max_drop:g}, even with the {most} most sensitive layers "
            f"in FP16.\n{results[most]}\n"
            "Try `edgedet train --qat`, more images, a larger --max-drop, or --fp16."
        )
    return with_fp16(count), results[count]


def _count_to_quieten(harms: list[float], noise: float, max_drop: float) -> int:
    """Return how many of the ranked layers must leave INT8 for the noise to fit the budget.

    Rounding moves AP up or down by chance. If that alone could break the budget on other images,
    a good result on these proves little. The noise's variance goes with the harm left in INT8.
    """
    harm_left = np.cumsum(harms[::-1])[::-1]  # With 0, 1, 2... layers in FP16.
    all_harm = harm_left[0]
    too_noisy = noise**2 * harm_left > max_drop**2 * all_harm
    return int(too_noisy.sum())


def _fewest(meets: Callable[[int], bool], low: int, high: int) -> int | None:
    """Search from `low` to `high` in growing steps, then bisect. None if `high` fails too."""
    failing = low - 1
    while failing < high:
        step = max(math.ceil((failing - low) * _STEP_GROWTH), 1)
        trial = min(failing + step, high)
        if meets(trial):
            return _bisect(meets, failing, trial)
        failing = trial
    return None


def _bisect(meets: Callable[[int], bool], failing: int, passing: int) -> int:
    while passing - failing > 1:
        middle = (failing + passing) // 2
        if meets(middle):
            passing = middle
        else:
            failing = middle
    return passing
