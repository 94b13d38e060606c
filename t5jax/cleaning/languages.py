"""Language identification: langdetect for C4, and cld3 for mC4."""

import functools

import gcld3
import langdetect_rs

from t5jax.data.mixtures.mc4_languages import UNDETERMINED

SAMPLE_CHARACTERS = 200

_get_cld3_identifier = functools.cache(gcld3.NNetLanguageIdentifier)


@functools.cache
def _get_langdetect_factory() -> langdetect_rs.DetectorFactory:
    factory = langdetect_rs.DetectorFactory()
    factory.load_profile(langdetect_rs.PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


def is_english(text: str, threshold: float) -> bool:
    """Returns whether English is langdetect's top result, with probability >= `threshold`."""
    detector = _get_langdetect_factory().create()
    detector.append(text)
    try:
        top_results = detector.get_probabilities()[:1]
    except langdetect_rs.LangDetectException:  # The text has no letters.
        return False
    return any(result.lang == "en" and result.prob >= threshold for result in top_results)


def identify_language(
    text: str, threshold: float, min_bytes: int = 100, max_bytes: int = 10_000
) -> str:
    """Returns cld3's language code for the first `max_bytes` of `text`.

    The result is `UNDETERMINED` if it is unreliable, its probability is below `threshold`, or the
    text is shorter than `min_bytes`.
    """
    identifier = _get_cld3_identifier(min_num_bytes=min_bytes, max_num_bytes=max_bytes)
    result = identifier.FindLanguage(text)
    is_confident = result.is_reliable and result.probability >= threshold
    return result.language if is_confident else UNDETERMINED


def guess_language(sample: str) -> str:
    """Returns a fast estimate for the report, for a page removed before language identification."""
    return identify_language(sample, threshold=0, min_bytes=20, max_bytes=1000)
