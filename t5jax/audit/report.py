"""Writes the result of an audit as an HTML page and as JSON lines."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from t5jax.audit.extraction import AuditResult, Candidate
from t5jax.io import atomic_write
from t5jax.reports import page

HTML_FILENAME = "audit.html"
CANDIDATES_FILENAME = "candidates.jsonl"


def list_distinct_matches(result: AuditResult) -> list[Candidate]:
    """Returns the confirmed candidates, rarest first, except those within a longer excerpt."""
    distinct: list[Candidate] = []
    for candidate in sorted(result.candidates, key=lambda candidate: -candidate.tokens):
        if candidate.documents and all(
            candidate.excerpt not in other.excerpt for other in distinct
        ):
            distinct.append(candidate)
    return sorted(distinct, key=lambda candidate: candidate.documents)


def format_summary(result: AuditResult) -> str:
    """Returns one sentence with the number of confirmed candidates and distinct excerpts."""
    confirmed_count = sum(candidate.documents > 0 for candidate in result.candidates)
    return (
        f"{confirmed_count:,} of {len(result.candidates):,} candidates repeat "
        f"{result.config.window_length} tokens or more of the {result.document_count:,} training "
        f"documents, in {len(list_distinct_matches(result)):,} distinct excerpts."
    )


def write_report(result: AuditResult, model_name: str, output_directory: Path) -> None:
    """Writes `CANDIDATES_FILENAME` and `HTML_FILENAME` to `output_directory`."""
    with (
        atomic_write.write_atomically(output_directory / CANDIDATES_FILENAME) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for candidate in result.candidates:
            print(atomic_write.encode_json(dataclasses.asdict(candidate)), file=file)
    page.write_page(
        output_directory / HTML_FILENAME,
        f"Memorisation audit of {model_name}",
        _render_sections(result),
    )


def _render_sections(result: AuditResult) -> Iterator[str]:
    config = result.config
    yield page.render_paragraph(page.render_tag("strong", format_summary(result)))
    yield page.render_paragraph(
        f"The model generated {config.sample_count:,} samples of up to {config.sample_length} "
        f"tokens with each of three strategies, and each ranking selected up to {config.top_count} "
        "of them. Text that was not found may still be memorised: more samples, or other prompts, "
        "find more. This page quotes training data, so treat it as equally sensitive."
    )
    if confirmed := list_distinct_matches(result):
        yield page.render_heading("Memorised text, the rarest first")
        rows = [
            (f"{candidate.documents:,}", f"{candidate.tokens:,}", _highlight_excerpt(candidate))
            for candidate in confirmed
        ]
        yield page.render_table(
            ("Documents", "Tokens", "Sample, with the excerpt marked"), rows, (0, 1)
        )
    yield page.render_heading("Confirmed candidates, by sampling strategy and ranking")
    pairs = sorted({pair for candidate in result.candidates for pair in candidate.chosen_by})
    strategies = list(dict.fromkeys(strategy for strategy, _ in pairs))
    rankings = list(dict.fromkeys(ranking for _, ranking in pairs))
    count_rows = [
        (
            ranking,
            *(
                _format_confirmed_count(result.candidates, (strategy, ranking))
                for strategy in strategies
            ),
        )
        for ranking in rankings
    ]
    yield page.render_table(("Ranking", *strategies), count_rows, range(1, 4))


def _highlight_excerpt(candidate: Candidate) -> str:
    before, excerpt, after = candidate.text.partition(candidate.excerpt)
    return page.join_html([before, page.render_tag("mark", excerpt), after])


def _format_confirmed_count(candidates: Sequence[Candidate], pair: tuple[str, str]) -> str:
    is_confirmed = [
        candidate.documents > 0 for candidate in candidates if pair in candidate.chosen_by
    ]
    return f"{sum(is_confirmed)} of {len(is_confirmed)}"
