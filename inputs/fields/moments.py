"""The mean and the deviation of numbers that come in parts."""

from typing import NamedTuple

import numpy as np

from dinrec.inputs.samples import Array


class Moments(NamedTuple):
    """Of each number feature, after asinh, which tames prices and counts and leaves small values alone."""

    seen: list[float]
    mean: list[float]
    squares: list[float]
    """The sum of the squared distances from the mean."""

    @staticmethod
    def of(numbers: Array) -> "Moments":
        """[N, width], with NaN where a value is missing."""
        values = np.arcsinh(numbers)
        seen = np.count_nonzero(~np.isnan(values), axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(seen, 1)
        return Moments(seen.tolist(), mean.tolist(), np.nansum((values - mean) ** 2, axis=0).tolist())

    def plus(self, other: "Moments") -> "Moments":
        """By the formula of Chan, Golub and LeVeque."""
        (seen, mean, squares), (more, other_mean, other_squares) = np.array(self), np.array(other)
        gap, share = other_mean - mean, more / np.maximum(seen + more, 1)
        squares = squares + other_squares + gap**2 * seen * share
        return Moments((seen + more).tolist(), (mean + gap * share).tolist(), squares.tolist())

    def scales(self) -> dict[str, list[float]]:
        seen, mean, squares = np.array(self)
        deviation = np.sqrt(squares / np.maximum(seen, 1))
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1
        # Rounding removes the trace of where the files were cut.
        return {"mean": mean.astype("f4").tolist(), "deviation": deviation.astype("f4").tolist()}
