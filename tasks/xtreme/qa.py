"""XQuAD (Artetxe et al., 2020), MLQA (Lewis et al., 2020) and TyDi QA (Clark et al., 2020)."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

from t5jax.data.config import DataConfig
from t5jax.data.examples import Record
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import (
    OfficialSplits,
    Scorer,
    SupervisedObjective,
    is_labelled,
)
from t5jax.data.sources.base import Source
from t5jax.data.sources.views import SourceView, SplitSpec
from t5jax.data.task import SupervisedTask
from t5jax.metrics import question_answering
from t5jax.tasks import squad
from t5jax.tasks.official import OfficialDataset
from t5jax.tasks.xtreme.benchmark import Benchmark, LanguageSpecs

_XQUAD_LANGUAGES = ["ar", "de", "el", "en", "es", "hi", "ru", "th", "tr", "vi", "zh"]
# The sizes of the validation and test splits.
_MLQA_SIZES = {
    "ar": (517, 5335),
    "de": (512, 4517),
    "en": (1148, 11590),
    "es": (500, 5253),
    "hi": (507, 4918),
    "vi": (511, 5495),
    "zh": (504, 5137),
}
# The name in ids and filenames, and the sizes of the train and validation splits.
_TYDIQA_SPECS = {
    "ar": ("arabic", 14805, 921),
    "bn": ("bengali", 2390, 113),
    "en": ("english", 3696, 440),
    "fi": ("finnish", 6855, 782),
    "id": ("indonesian", 5702, 565),
    "ko": ("korean", 1625, 276),
    "ru": ("russian", 6490, 812),
    "sw": ("swahili", 2755, 499),
    "te": ("telugu", 5563, 669),
}
_RULES = (
    "em and f1 follow the mT5 paper: {} rule, against gold answers with spaces around their "
    "punctuation. official_em and official_f1 are for answers mapped back to the raw context, "
    "with each Chinese or Thai character as a word; so are answers from a file. illegal is the "
    "share of answers that are not in the context, and illegal_nfkc the same after NFKC."
)


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the tasks and mixtures of XQuAD, MLQA and TyDi QA, and mT5's SQuAD task."""
    objective = _create_objective("en", {"validation": 10570})
    description = "SQuAD 1.1 with mT5's padding, to train on for XQuAD and MLQA"
    english_task = SupervisedTask(
        "mt5_squad", squad.DATASET.create_source(config), objective, description, "en"
    )
    yield english_task

    def create_translated_specs(
        codes: Sequence[str], create_dataset: Callable[[str], OfficialDataset]
    ) -> LanguageSpecs:
        return {
            code: (create_dataset(code).create_source(config), objective)
            for code in codes
            if code != "en"
        }

    splits = OfficialSplits({"test": 1190}, default_split="test")
    xquad = {
        code: (
            _create_xquad_dataset(code).create_source(config),
            dataclasses.replace(_create_objective(code, {}), official_splits=splits),
        )
        for code in _XQUAD_LANGUAGES
    }
    # XQuAD has no validation split, so SQuAD's selects the best checkpoint.
    yield from Benchmark(
        "xquad",
        "XQuAD",
        xquad,
        english_task,
        create_translated_specs(_XQUAD_LANGUAGES, _create_translated_squad_dataset),
    ).create_entries()

    mlqa = {
        code: (
            _create_mlqa_dataset(code).create_source(config),
            _create_objective(
                code, {"validation": validation_size, "test": test_size}, is_mlqa=True
            ),
        )
        for code, (validation_size, test_size) in _MLQA_SIZES.items()
    }
    unevaluated_task = dataclasses.replace(english_task, is_evaluated=False)
    yield from Benchmark(
        "mlqa",
        "MLQA",
        mlqa,
        unevaluated_task,
        create_translated_specs([*mlqa], _create_translated_squad_dataset),
    ).create_entries()

    tydiqa = {
        code: (
            _create_tydiqa_source(code, config),
            _create_objective(code, {"validation": validation_size}),
        )
        for code, (*_, validation_size) in _TYDIQA_SPECS.items()
    }
    yield from Benchmark(
        "tydiqa",
        "TyDi QA's gold passages",
        tydiqa,
        translated=create_translated_specs([*tydiqa], _create_translated_tydiqa_dataset),
        in_language_rates={code: train_size for code, (_, train_size, _) in _TYDIQA_SPECS.items()},
    ).create_entries()


def _create_xquad_dataset(language: str) -> OfficialDataset:
    patterns = {"test": [f"xquad.{language}.json"]}
    return OfficialDataset("xquad", patterns, squad.read_records, f"xquad/{language}:3.*.*")


def _create_translated_squad_dataset(language: str) -> OfficialDataset:
    patterns = _get_patterns("translate-train", f"squad.translate.train.en-{language}.json")
    name, splits = f"xquad/{language}:3.*.*", {"train": "translate-train"}
    return OfficialDataset("squad", {"train": patterns}, squad.read_records, name, splits)


def _create_mlqa_dataset(language: str) -> OfficialDataset:
    patterns = {}
    for split, file_split in (("validation", "dev"), ("test", "test")):
        name = f"{file_split}-context-{language}-question-{language}.json"
        patterns[split] = [*_get_patterns(file_split, name), f"MLQA_V1/{file_split}/{name}"]
    return OfficialDataset("mlqa", patterns, squad.read_records, f"mlqa/{language}:1.*.*")


def _create_tydiqa_source(language: str, config: DataConfig) -> Source:
    name, stem = _TYDIQA_SPECS[language][0], "tydiqa-goldp-v1.1"
    patterns = {  # The official files take precedence, since XTREME's have blank answers.
        "train": [
            *_get_patterns(f"{stem}-train", f"tydiqa.goldp.{language}.train.json"),
            *_get_patterns(f"{stem}-train", f"{stem}-train.json"),
        ],
        "validation": [
            *_get_patterns(f"{stem}-dev", f"tydiqa-goldp-dev-{name}.json"),
            f"{stem}-dev.json",
            *_get_patterns(f"{stem}-dev", f"tydiqa.goldp.{language}.dev.json"),
        ],
    }
    splits = {"validation": f"validation-{language}"}
    source = OfficialDataset(
        "tydiqa", patterns, squad.read_records, "tydi_qa/goldp:3.*.*", splits
    ).create_source(config)
    other_prefixes = tuple(f"{other}-" for other, *_ in _TYDIQA_SPECS.values() if other != name)

    def select_language(records: list[Record]) -> list[Record]:
        """A file may hold all languages, which the id prefixes then distinguish."""
        return [record for record in records if not str(record["id"]).startswith(other_prefixes)]

    return SourceView(
        "tydiqa",
        {split: SplitSpec(source, [split], select_records=select_language) for split in patterns},
    )


def _create_translated_tydiqa_dataset(language: str) -> OfficialDataset:
    patterns = _get_patterns("translate-train", f"tydiqa.translate.train.en-{language}.json")
    splits = {"train": f"translate-train-{language}"}
    return OfficialDataset(
        "tydiqa", {"train": patterns}, squad.read_records, "tydi_qa/goldp:3.*.*", splits
    )


def _get_patterns(directory: str, name: str) -> list[str]:
    return [name, f"{directory}/{name}"]


class _PaddingTable(dict[int, str]):
    """A `str.translate` table that pads all but letters, numbers, marks and `_` with spaces."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        is_word_character = character == "_" or unicodedata.category(character)[0] in "LNM"
        return self.setdefault(code_point, character if is_word_character else f" {character} ")


_PADDING_TABLE = _PaddingTable()


def pad_punctuation(text: str) -> str:
    """Puts spaces around punctuation and symbols, as mT5 does."""
    return squad.collapse_whitespace(text.translate(_PADDING_TABLE))


def _create_objective(
    language: str, sizes: Mapping[str, int], is_mlqa: bool = False
) -> SupervisedObjective:
    tokenize_mlqa = functools.partial(question_answering.tokenize_mlqa, language)
    tokenize: question_answering.Tokenizer = (
        tokenize_mlqa if is_mlqa else question_answering.tokenize_squad
    )
    unspaced_tokenizers: dict[str, question_answering.Tokenizer] = {
        "zh": tokenize_mlqa,
        "th": question_answering.tokenize_characters,
    }
    objective = squad.create_objective(
        pad_punctuation,
        tokenize=tokenize,
        tokenize_official=unspaced_tokenizers.get(language, tokenize),
    )
    assert objective.scoring.compute_postprocessed_metrics is not None
    scoring = dataclasses.replace(
        objective.scoring,
        compute_metrics=_add_illegal_rates(objective.scoring.compute_metrics, pad_punctuation),
        compute_postprocessed_metrics=_add_illegal_rates(
            objective.scoring.compute_postprocessed_metrics, str
        ),
        supports_unlabelled=True,
        description=_RULES.format("MLQA's" if is_mlqa else "SQuAD's English"),
    )
    return dataclasses.replace(
        objective,
        scoring=scoring,
        format_training_pairs=lambda record: (
            [objective.format_prompt(record)] if is_labelled(record) else []
        ),
        target_length=512,
        official_splits=OfficialSplits(sizes),
    )


def _add_illegal_rates(scorer: Scorer, preprocess: Callable[[str], str]) -> Scorer:
    """Extends `scorer` with the `illegal` metrics, which need no gold answers."""

    def compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
        scores = scorer(records, predictions) if any(map(is_labelled, records)) else {}
        return scores | question_answering.compute_illegal_rates(
            [preprocess(record["context"]) for record in records], predictions
        )

    return compute_metrics
