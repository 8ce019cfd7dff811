"""A small statistical model of noisy labels, which makes suspicions of all kinds comparable."""

from __future__ import annotations

import numpy as np

# The share of labels assumed to have each kind of mistake, before anything is seen. It scales the
# odds of all suspects alike, so their order hardly depends on it.
MISTAKE_RATE = 0.02
_STEPS = 30
_PULL = 2.0  # Toward the starting weights. It decides where there are only a few examples.


def fit_choice(
    cues: np.ndarray, chosen: np.ndarray, start: np.ndarray, noise: float = 0.0
) -> np.ndarray:
    """Fit a conditional logit: the weights with which `softmax(cues @ weights)` predicts `chosen`.

    Args:
        cues: (N, C, F): F numbers for each of the C choices of N examples. N may be 0.
        chosen: (N,) indices of choices.
        start: (F,) the weights to assume without examples.
        noise: The share of `chosen` that is another choice at random.
    """
    weights, rows = start.astype(np.float64), np.arange(len(cues))
    for _ in range(_STEPS):  # Expectation-maximisation, with one Newton step in each round.
        belief = softmax(cues @ weights)
        target = posterior(belief, chosen, noise) if noise else np.zeros_like(belief)
        if not noise:
            target[rows, chosen] = 1
        gradient = np.einsum("nc,ncf->f", target - belief, cues) - _PULL * (weights - start)
        centred = cues - np.einsum("nc,ncf->nf", belief, cues)[:, None]
        spread = (centred * np.sqrt(belief)[..., None]).reshape(-1, len(start))
        step = np.linalg.solve(spread.T @ spread + _PULL * np.eye(len(start)), gradient)
        longest = np.abs(step).max()
        weights += step / max(2 * longest, 1)  # A full step can overshoot, far from the optimum.
        if longest < 1e-3:
            break
    return weights


def posterior(belief: np.ndarray, chosen: np.ndarray, noise: float) -> np.ndarray:
    """Return (N, C): `belief` in each choice, once the noisy `chosen` is known too."""
    rows = np.arange(len(belief))
    joint = belief * (noise / (belief.shape[1] - 1))
    joint[rows, chosen] = belief[rows, chosen] * (1 - noise)
    return joint / joint.sum(axis=1, keepdims=True)


def suspicion(log_odds: np.ndarray) -> np.ndarray:
    """Return the chance of a mistake, given the log of how much likelier one makes what is seen."""
    odds = MISTAKE_RATE * np.exp(log_odds.clip(-50, 50))
    return odds / (1 + odds)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def logit(shares: np.ndarray) -> np.ndarray:
    inside = shares.astype(np.float64).clip(1e-3, 1 - 1e-3)
    return np.log(inside / (1 - inside))
