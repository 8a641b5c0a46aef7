"""95% intervals for what was measured on a sample."""

import math

import numpy as np

from retro.store.arrays import Array

RESAMPLES = 1000
_Z = 1.96  # standard deviations


def interval_of_mean(values: Array) -> list[float]:
    """Return Wilson's interval for a share, which is not empty at 0%, or else a bootstrap's."""
    count, mean = len(values), float(values.mean())
    if np.isin(values, (0, 1)).all():
        middle = count * mean + _Z**2 / 2
        half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
        return np.clip(np.array([middle - half, middle + half]) / (count + _Z**2), 0, 1).tolist()
    rng = np.random.default_rng(0)
    means = [rng.choice(values, count).mean() for _ in range(RESAMPLES)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def margin_of_sum(sample: Array, population: int) -> float:
    """Return the margin of the sum of a `sample`, drawn without replacement from `population`."""
    unsampled = 1 - len(sample) / population
    return float(_Z * sample.std() * math.sqrt(len(sample) * unsampled))
