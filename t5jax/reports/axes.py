"""The range, the scale and the ticks of a chart's axis."""

import dataclasses
import math

import numpy as np

from t5jax.reports.numbers import format_abbreviated

# Beyond these, sums and ticks could overflow or underflow.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-300, 1e300
_MIN_RELATIVE_SPAN = 1e-3  # Keeps the tick labels short and distinct.
_MIN_LOG_RATIO = 10
_MAX_TICK_COUNT = 6


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis from `low` to `high`. `margin` is the fraction of its length blank at each end."""

    low: float
    high: float
    is_log: bool
    margin: float

    @classmethod
    def from_range(cls, low: float, high: float, may_be_log: bool, margin: float = 0) -> "Axis":
        """Returns an axis that covers `low` to `high`.

        It is logarithmic if `may_be_log`, `low` is positive, and `high` is at least 10 times `low`.
        """
        low, high = (min(max(float(end), -_MAX_MAGNITUDE), _MAX_MAGNITUDE) for end in (low, high))
        if high - low <= max(abs(high) * _MIN_RELATIVE_SPAN, _MIN_MAGNITUDE):
            padding = abs(high) / 20 if abs(high) > _MIN_MAGNITUDE else 1
            low, high = low - padding, high + padding
        is_log = may_be_log and low > _MIN_MAGNITUDE and high >= low * _MIN_LOG_RATIO
        return cls(low, high, is_log, margin)

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Maps `values` to positions on the axis, from 0 at the low end to 1 at the high end."""
        scaled = np.concatenate([[self.low, self.high], np.clip(values, self.low, self.high)])
        scaled = np.log(scaled) if self.is_log else scaled
        fractions = (scaled[2:] - scaled[0]) / (scaled[1] - scaled[0])
        return self.margin + fractions * (1 - 2 * self.margin)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Returns the position and the label of each tick."""
        values = self._compute_log_ticks() if self.is_log else self._compute_linear_ticks()
        positions = self.normalize(np.array(values))
        labels = [format_abbreviated(value, 6) for value in values]
        return list(zip(positions, labels, strict=True))

    def _compute_linear_ticks(self) -> list[float]:
        min_spacing = (self.high - self.low) / _MAX_TICK_COUNT
        unit = 10.0 ** math.floor(math.log10(min_spacing))
        spacing = next(
            unit * multiple for multiple in (1, 2, 5, 10, 20) if unit * multiple > min_spacing
        )
        return [
            spacing * i
            for i in range(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)
        ]

    def _compute_log_ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for multiples in ((1, 2, 5), (1, 3), (1,)):
            round_values = (multiple * 10.0**power for power in powers for multiple in multiples)
            values = [value for value in round_values if self.low <= value <= self.high]
            if len(values) <= _MAX_TICK_COUNT:
                break
        return values[:: math.ceil(len(values) / _MAX_TICK_COUNT)]
