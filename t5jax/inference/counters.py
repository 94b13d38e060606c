"""Counters of the rows that are affected by truncation, unknown tokens or the length limit."""

import dataclasses
from collections import Counter, defaultdict

from t5jax.vocabulary import UNKNOWN_INPUT_WARNING

UNKNOWN_TOKENS, TRUNCATED_TOKENS = "unknown_tokens", "truncated_tokens"
LOST_TOKEN_FIELDS = (UNKNOWN_TOKENS, TRUNCATED_TOKENS)
"""The output fields that count a row's unknown and truncated tokens."""

_MAX_LISTED_ROWS = 10


@dataclasses.dataclass
class InferenceCounters:
    """The counts from which `format_warnings` builds its messages.

    Attributes:
        counts: the numbers of inputs and predictions, in total and with each problem.
        row_numbers: the first affected rows, numbered from 1, for each of `LOST_TOKEN_FIELDS`.
        max_input_length: the number of tokens in the longest input.
    """

    counts: Counter[str] = dataclasses.field(default_factory=Counter)
    row_numbers: dict[str, list[int]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    max_input_length: int = 0

    def add_input(self, index: int, length: int, lost_tokens: dict[str, int]) -> None:
        """Counts the row at `index`, of `length` tokens, with its nonzero `lost_tokens`."""
        self.counts["inputs"] += 1
        self.max_input_length = max(self.max_input_length, length)
        for field in lost_tokens:
            self.counts[field] += 1
            if self.counts[field] <= _MAX_LISTED_ROWS:
                self.row_numbers[field].append(index + 1)

    def add_prediction(self, is_finished: bool, has_sentinel: bool, is_invalid_label: bool) -> None:
        """Counts one input's best prediction."""
        self.counts["predictions"] += 1
        self.counts["unfinished"] += not is_finished
        self.counts["sentinels"] += has_sentinel
        self.counts["invalid_labels"] += is_invalid_label

    def format_warnings(self) -> list[str]:
        """Returns one message for each problem with a nonzero count."""
        input_count, prediction_count = self.counts["inputs"], self.counts["predictions"]
        messages = {
            TRUNCATED_TOKENS: (
                f"of {input_count:,} inputs were truncated; a maximum input length of "
                f"{self.max_input_length:,} would fit them all. "
                f"{self._format_row_numbers(TRUNCATED_TOKENS)}"
            ),
            UNKNOWN_TOKENS: (
                f"of {input_count:,} rows have tokens that are {UNKNOWN_INPUT_WARNING} "
                f"{self._format_row_numbers(UNKNOWN_TOKENS)}"
            ),
            "unfinished": f"of {prediction_count:,} predictions reached the maximum length.",
            "sentinels": (
                f"of {prediction_count:,} predictions contain a sentinel (<extra_id_N>). A model "
                "that predicts masked spans needs fine-tuning, or more of it. --ban-sentinels, or "
                "the setting ban_sentinels, suppresses them."
            ),
            "invalid_labels": (
                f"of {prediction_count:,} predictions are not labels of the training data."
            ),
        }
        return [
            f"{self.counts[key]:,} {text}" for key, text in messages.items() if self.counts[key]
        ]

    def _format_row_numbers(self, field: str) -> str:
        ellipsis = ", ..." if self.counts[field] > _MAX_LISTED_ROWS else "."
        return f"Rows: {', '.join(map(str, self.row_numbers[field]))}{ellipsis}"
