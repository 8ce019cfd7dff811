"""The search alone, on a model of 100 equal layers whose drop is a given function."""

import pytest

from edgedet.errors import EdgedetError
from edgedet.quantize.accuracy import Accuracy
from edgedet.quantize.guard import meet_budget
from edgedet.quantize.placement import QuantizableLayer, Recipe

LAYERS = [QuantizableLayer(str(number), None, 10, None) for number in range(100)]


def kept(drop, error=0.0, shift=0.0):
    def measure(recipe):
        loss = drop(len(recipe.fp16_layers))
        return Accuracy(
            measure="AP", fp32=50, int8=50 - loss, error=error, score_shift=shift, boxes=9, images=9
        )

    harm = {layer.name: 0.5 ** (99 - number) for number, layer in enumerate(LAYERS)}
    recipe, _ = meet_budget(
        Recipe(ranges=dict.fromkeys(harm, 1.0)), LAYERS, 0.3, measure, lambda: harm
    )
    return sorted(map(int, recipe.fp16_layers))


@pytest.mark.parametrize("needed", [0, 1, 2, 7, 15, 16, 37, 50])
def test_the_fewest_and_most_harmful_layers_stay(needed):
    assert kept(lambda count: float(count < needed)) == list(range(100 - needed, 100))


def test_a_noisy_measurement_is_not_taken_on_trust():
    assert len(kept(lambda count: 0, error=0.5)) == 4  # (0.3 / (2 * 0.5))**2 of the harm may stay.
    assert len(kept(lambda count: 0, error=1000)) == 15
    assert len(kept(lambda count: float(count > 2), error=0.5)) == 2


@pytest.mark.parametrize(
    "case", [{"drop": lambda count: float(count < 51)}, {"drop": lambda count: 0, "shift": 0.1}]
)
def test_too_much_fp16_or_sunken_scores_fail(case):
    with pytest.raises(EdgedetError, match="cannot meet"):
        kept(**case)
