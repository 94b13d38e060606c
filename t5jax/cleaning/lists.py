"""The user's lists of bad words, domains and URLs."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import pydantic

from t5jax.cleaning import rules
from t5jax.cleaning.config import LANGUAGES, CleanConfig
from t5jax.errors import UserError
from t5jax.io import files, storage

_TABLE_CHARACTER = re.compile(r'[\t,;"]')
_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*")
_REALNEWS_SCHEMA = pydantic.TypeAdapter(dict[str, Literal[True] | list[str]])


@dataclasses.dataclass(frozen=True)
class FilterLists:
    """The paths of the lists; only these are sent to the workers.

    Attributes:
        bad_word_files: `(language, path)` pairs. A list whose language is None applies to all.
    """

    bad_word_files: list[tuple[str | None, Path]]
    domain_files: list[Path]
    url_files: list[Path]

    @classmethod
    def from_config(cls, config: CleanConfig) -> "FilterLists":
        """Finds and validates the lists, so that `UserError` is raised before any page is read."""
        lists = cls(
            [pair for name in config.bad_words for pair in _find_bad_word_files(name)],
            files.find_files(config.domains or ()),
            files.find_files(config.urls),
        )
        for _, path in lists.bad_word_files:
            _check_plain_list(path)
        for path in lists.url_files:
            next(read_entries(path))
        lists.load_domains()
        return lists

    def load_bad_words(self, language: str) -> rules.BadWordMatcher:
        """Returns a matcher for the bad words that apply to `language`."""
        language = _get_base_language(language)
        paths = [path for code, path in self.bad_word_files if code in (None, language)]
        return rules.BadWordMatcher(
            (entry for path in paths for entry in read_entries(path)), language
        )

    def load_domains(self) -> rules.Domains:
        """Returns the allowed subdomains of each listed domain."""
        return {
            name: subdomains
            for path in self.domain_files
            for name, subdomains in _read_domains(path)
        }


def read_entries(path: Path) -> Iterator[str]:
    """Yields the stripped, non-blank lines of `path`. Raises `UserError` if there are none."""
    entries = filter(None, map(str.strip, files.iterate_lines(path)))
    first = next(entries, None)
    if first is None:
        raise UserError(f"{path} is empty. A list has one entry on each line.")
    yield first
    yield from entries


def _check_plain_list(path: Path) -> None:
    """Raises `UserError` if at least half of the lines look like table rows or JSON.

    A few such lines are allowed, because a phrase may contain a comma.
    """
    lines = list(read_entries(path))
    rows = list(filter(_TABLE_CHARACTER.search, lines))
    if 2 * len(rows) >= len(lines):
        raise UserError(
            f"{path} is not a plain list: {rows[0]!r:.80} would be taken as one bad word. Put one "
            "word or phrase on each line, with no quotes or other columns."
        )


def _get_base_language(name: str) -> str:
    return re.split(r"[-_.]", name.lower())[0]


def _find_bad_word_files(name: str) -> list[tuple[str | None, Path]]:
    paths = files.find_files(name)
    if not storage.parse_path(name).is_dir():
        return [(None, path) for path in paths]
    codes = [_get_base_language(path.name) for path in paths]
    if not set(codes) & set(LANGUAGES):
        raise UserError(
            f"No file in {name} is named after a language, as in en or de.txt. Rename the lists, "
            "or give the files themselves to apply them to every language."
        )
    return [(code, path) for code, path in zip(codes, paths, strict=True) if code in LANGUAGES]


def _read_domains(path: Path) -> Iterator[tuple[str, list[str] | None]]:
    lines = list(read_entries(path))
    domains: dict[str, Literal[True] | list[str]] = dict.fromkeys(lines, True)
    if lines[0].startswith(("{", "[")):
        try:
            domains = _REALNEWS_SCHEMA.validate_json("\n".join(lines))
        except ValueError as error:
            raise UserError(
                f"{path} is not a list of domains. Put one on each line, or use JSON such as "
                '{"bbc.co.uk": true, "duke.edu": ["today"]}.'
            ) from error
    for name, subdomains in domains.items():
        host = rules.get_host(f"http://{name}")
        if not _DOMAIN.fullmatch(host):
            raise UserError(f"{path} lists {name!r:.80}, which is not a domain such as bbc.co.uk.")
        yield host, None if subdomains is True else subdomains
