"""The fixed sample of a split that a limited evaluation during training uses."""

import itertools
import random


def sample_indices(total_count: int, sample_size: int) -> list[int]:
    """Returns one pseudo-random index from each of `sample_size` equal ranges, in order.

    The ranges keep the class proportions of a sorted file, and the random offsets keep those of a
    periodic file. The result depends on the two arguments only.
    """
    sample_size = min(sample_size, total_count)
    generator = random.Random(0)  # Python guarantees the sequence of `random()` across versions.
    bounds = [index * total_count // sample_size for index in range(sample_size + 1)]
    return [
        start + int(generator.random() * (end - start)) for start, end in itertools.pairwise(bounds)
    ]
