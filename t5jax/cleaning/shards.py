"""Writes the output shards.

Each partition compresses its pages into gzip fragments, and a shard is a concatenation of them.
"""

import collections
import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from t5jax.cleaning import rules
from t5jax.cleaning.config import CleanConfig
from t5jax.cleaning.page import Page
from t5jax.io import atomic_write

_GZIP_LEVEL = 4  # Nearly twice as fast as the default, 6.


class Fragment(NamedTuple):
    """One gzip member at `offset` in `path`: a partition's pages of one language and split."""

    language: str
    split: str
    path: Path
    offset: int
    size: int


class Shard(NamedTuple):
    """An output file, and the fragments to concatenate into it."""

    path: Path
    fragments: Sequence[Fragment]


def write_fragments(pages: Iterable[Page], path: Path) -> list[Fragment]:
    """Writes `pages` to `path` as one gzip member per language and split, and returns these."""
    lines, fragments = collections.defaultdict(list), []
    for page in pages:
        fields = {"text": page.text, "timestamp": page.timestamp, "url": page.url}
        line = json.dumps(fields, ensure_ascii=False) + "\n"
        lines[str(page.language), rules.assign_split(page.url)].append(line.encode())
    with atomic_write.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for (language, split), group in lines.items():
            data = gzip.compress(b"".join(group), _GZIP_LEVEL, mtime=0)
            fragments.append(Fragment(language, split, path, file.tell(), len(data)))
            file.write(data)
    return fragments


def plan_shards(
    fragments: Iterable[Fragment], directory: Path, config: CleanConfig
) -> Iterator[Shard]:
    """Groups `fragments` into shards in `directory`, with the file names of allenai/c4."""
    fragments_by_stem = collections.defaultdict(list)
    for fragment in fragments:
        stem = f"c4-{fragment.split}."
        if config.style_spec.is_multilingual:
            split_suffix = "" if fragment.split == "train" else "-validation"
            stem = f"c4-{fragment.language}{split_suffix}.tfrecord-"
        fragments_by_stem[stem].append((fragment, fragment.size))
    for stem, sized_items in fragments_by_stem.items():
        groups = group_by_size(sized_items, config.shard_megabytes * 1e6)
        for index, group in enumerate(groups):
            yield Shard(directory / f"{stem}{index:05}-of-{len(groups):05}.json.gz", group)


def write_shard(shard: Shard) -> None:
    """Concatenates the fragments of `shard` into its file, atomically."""
    with (
        atomic_write.write_atomically(shard.path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for fragment in shard.fragments:
            with fragment.path.open("rb") as source:
                source.seek(fragment.offset)
                file.write(source.read(fragment.size))


def group_by_size[T](sized_items: Iterable[tuple[T, int]], max_size: float) -> list[list[T]]:
    """Groups consecutive `(item, size)` pairs up to a total of `max_size` per group.

    An item larger than `max_size` forms its own group.
    """
    groups: list[list[T]] = []
    capacity = 0.0
    for item, size in sized_items:
        if not groups or size > capacity:
            groups.append([])
            capacity = max_size
        groups[-1].append(item)
        capacity -= size
    return groups
