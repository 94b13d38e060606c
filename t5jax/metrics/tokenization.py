"""Normalization, words and sentences for text in any script."""

import unicodedata

import regex

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CJK_CHARACTER = regex.compile(f"[{_CJK}]")
_SOUTHEAST_ASIAN_RUN = regex.compile(f"[{_SOUTHEAST_ASIAN}]+")
_UNSPACED_CHARACTER = regex.compile(f"[{_CJK}{_SOUTHEAST_ASIAN}]")
# NFKC decomposes these Thai and Lao letters, but ICU's dictionaries have the composed forms.
_COMPOSED_LETTERS = {unicodedata.normalize("NFKC", c): c for c in "\u0e33\u0eb3\u0edc\u0edd"}

# SentencePiece's default normalizer turns zero-width and directional characters into a space.
_INVISIBLE_RUN = regex.compile(r" ?[\u200b-\u200f\ufeff][ \u200b-\u200f\ufeff]*")
_SENTENCE_BOUNDARY = regex.compile(
    r"\n|(?<= \.) |(?<=[\p{Sentence_Terminal}--\p{ASCII}])", regex.V1
)

_SIGN = r"(?:(?<![\w)\]%])-)?"
_WORD = regex.compile(rf"(?:{_SIGN}(?=\d))?[\p{{L}}\p{{N}}][\p{{L}}\p{{M}}\p{{N}}]*")
_ANSWER_TOKEN = regex.compile(
    rf"{_SIGN}(?:(?<![\w.])\.)?\d+(?:[.,:/]\d+)*\w*"  # A number with its sign and separators.
    r"|\w+"
    r"|!="
    r"|(?![\s¿¡\p{Terminal_Punctuation}\p{Quotation_Mark}])\X"  # A symbol, operator or bracket.
)
_INNER_MARK = regex.compile(r"(?<=\p{L})['’.](?=\p{L})")
_INNER_HYPHEN = regex.compile(r"(?<=[\p{L}\p{M}]{2})\p{Pd}(?=\p{L})")
_GROUPED_DIGITS = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_LEADING_ARTICLE = regex.compile(r"^(?:the|an?) (?=[a-z]{2})|^the (?=\w)")


def normalize_text(text: str) -> str:
    """Removes the differences that do not count in any metric of the user's own targets.

    These are the Unicode form (the result is NFKC), invisible characters, the kind of line ending,
    and whitespace at the end of a line or around the text. Other whitespace is kept.
    """
    text = _INVISIBLE_RUN.sub(" ", unicodedata.normalize("NFKC", text))
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


def is_unspaced(text: str) -> bool:
    """Whether over a quarter of `text` is in a script that has no spaces between words."""
    return len(_UNSPACED_CHARACTER.findall(text)) > len(text) / 4


def count_words(text: str) -> float:
    """Estimates the length in words, from 2 CJK or 4 Southeast Asian characters per word."""
    spaced_text = _UNSPACED_CHARACTER.sub(" ", text)
    return (
        sum(any(map(str.isalnum, word)) for word in spaced_text.split())
        + len(_CJK_CHARACTER.findall(text)) / 2
        + sum(map(len, _SOUTHEAST_ASIAN_RUN.findall(text))) / 4
    )


def split_sentences(text: str) -> list[str]:
    """Splits at line breaks, at T5's ` . `, and at the sentence punctuation of any script."""
    import sentencex

    # With English rules, sentencex misses some terminators, such as Khmer's.
    parts = _SENTENCE_BOUNDARY.split(text)
    sentences = (sentence.strip() for part in parts for sentence in sentencex.segment("en", part))
    return list(filter(None, sentences))


def split_words(text: str) -> list[str]:
    """Returns the lowercase words that ROUGE counts.

    On ASCII text they are those of rouge-score, except that a number keeps its minus sign.
    """
    return _WORD.findall(_segment_text(text))


def split_answer_tokens(text: str) -> list[str]:
    """Returns the tokens that exact match and token F1 compare.

    Case, sentence punctuation, quotes and a leading English article are dropped. Numbers stay
    whole, and symbols are tokens. A text of punctuation only is a single token.
    """
    segmented = _LEADING_ARTICLE.sub("", _segment_text(text))
    segmented = _INNER_HYPHEN.sub(" ", _INNER_MARK.sub("", segmented))
    segmented = _GROUPED_DIGITS.sub(lambda match: match[0].replace(",", ""), segmented)
    return _ANSWER_TOKEN.findall(segmented) or text.split()


def _segment_text(text: str) -> str:
    """Lowercases `text`, and puts spaces around CJK characters and Southeast Asian words."""
    text = text.replace("İ", "i").lower().replace("\N{MINUS SIGN}", "-")
    return _SOUTHEAST_ASIAN_RUN.sub(_segment_run, _CJK_CHARACTER.sub(r" \g<0> ", text))


def _segment_run(match: regex.Match[str]) -> str:
    from icu4py.breakers import WordBreaker

    run = match[0]
    for decomposed, composed in _COMPOSED_LETTERS.items():
        run = run.replace(decomposed, composed)
    return f" {' '.join(WordBreaker(run, 'und'))} "
