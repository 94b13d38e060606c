"""Published scores, after fine-tuning on each task.

They are from Table 14 of the T5 paper (Raffel et al., 2020), from Roberts et al. (2020) for
closed-book QA, and from the mT5 paper (Xue et al., 2021) and its release for XTREME. They are on
the test sets, except those of SQuAD and TyDi QA, which are on the development sets.
"""

from t5jax.model import ModelConfig

# By `(d_model, d_ff)`.
_SIZE_BY_DIMENSIONS = {
    (512, 2048): "Small",
    (768, 3072): "Base",
    (1024, 4096): "Large",
    (1024, 16384): "3B",
    (1024, 65536): "11B",
}
# For T5 1.1 and mT5.
_SIZE_BY_D_MODEL = {512: "Small", 768: "Base", 1024: "Large", 2048: "3B", 4096: "11B"}

_SCORES: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("glue_cola", "matthews"): (41.0, 51.1, 61.2, 67.1, 71.6),
    ("glue_sst2", "accuracy"): (91.8, 95.2, 96.3, 97.4, 97.5),
    ("glue_mrpc", "f1"): (89.7, 90.7, 92.4, 92.5, 92.8),
    ("glue_mrpc", "accuracy"): (86.6, 87.5, 89.9, 90.0, 90.4),
    ("glue_stsb", "pearson"): (85.6, 89.4, 89.9, 90.6, 93.1),
    ("glue_stsb", "spearman"): (85.0, 88.6, 89.2, 89.8, 92.8),
    ("glue_qqp", "f1"): (70.0, 72.6, 73.9, 74.4, 75.1),
    ("glue_qqp", "accuracy"): (88.0, 89.4, 89.9, 89.7, 90.6),
    ("glue_mnli_matched", "accuracy"): (82.4, 87.1, 89.9, 91.4, 92.2),
    ("glue_mnli_mismatched", "accuracy"): (82.3, 86.2, 89.6, 91.2, 91.9),
    ("glue_qnli", "accuracy"): (90.3, 93.7, 94.8, 96.3, 96.9),
    ("glue_rte", "accuracy"): (69.9, 80.1, 87.2, 91.1, 92.8),
    ("glue_wnli_referent", "accuracy"): (69.2, 78.8, 85.6, 89.7, 94.5),
    ("super_glue_boolq", "accuracy"): (76.4, 81.4, 85.4, 89.9, 91.2),
    ("super_glue_cb", "f1"): (56.9, 86.2, 91.6, 90.3, 93.9),
    ("super_glue_cb", "accuracy"): (81.6, 94.0, 94.8, 94.4, 96.8),
    ("super_glue_copa", "accuracy"): (46.0, 71.2, 83.4, 92.0, 94.8),
    ("super_glue_multirc", "f1"): (69.3, 79.7, 83.3, 86.8, 88.1),
    ("super_glue_multirc", "em"): (26.3, 43.1, 50.7, 58.3, 63.3),
    ("super_glue_record", "f1"): (56.3, 75.0, 86.8, 91.2, 94.1),
    ("super_glue_record", "em"): (55.4, 74.2, 85.9, 90.4, 93.4),
    ("super_glue_rte", "accuracy"): (73.3, 81.5, 87.8, 90.7, 92.5),
    ("super_glue_wic", "accuracy"): (66.9, 68.3, 69.3, 72.1, 76.9),
    ("super_glue_wsc", "accuracy"): (70.5, 80.8, 86.3, 90.4, 93.8),
    ("squad", "em"): (79.10, 85.44, 86.66, 88.53, 91.26),
    ("squad", "f1"): (87.24, 92.08, 93.79, 94.95, 96.22),
    ("cnn_dailymail", "rouge1"): (41.12, 42.05, 42.50, 42.72, 43.52),
    ("cnn_dailymail", "rouge2"): (19.56, 20.34, 20.68, 21.02, 21.55),
    ("cnn_dailymail", "rougeLsum"): (38.35, 39.40, 39.75, 39.94, 40.69),
    ("wmt_en_de", "bleu"): (26.7, 30.9, 32.0, 31.8, 32.1),
    ("wmt_en_fr", "bleu"): (36.0, 41.2, 41.5, 42.6, 43.4),
    ("wmt_en_ro", "bleu"): (26.8, 28.0, 28.1, 28.2, 28.1),
    ("natural_questions", "em"): (None, 25.9, 28.5, 30.4, 32.6),
    ("web_questions", "em"): (None, 27.9, 30.6, 33.6, None),
    ("trivia_qa", "em"): (None, 23.8, None, None, 42.3),
}
# The columns of `_LANGUAGE_MEANS`: three encoder-only models, and then mT5's sizes.
_ENCODERS = ("mBERT", "XLM", "XLM-R")
_MT5_SIZES = ("Small", "Base", "Large", "XL", "XXL")
_LANGUAGE_MEANS: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("xnli", "accuracy"): (65.4, 69.1, 79.2, 67.5, 75.4, 81.1, 82.9, 85.0),
    ("pawsx", "accuracy"): (81.9, 80.9, 86.4, 82.4, 86.4, 88.9, 89.6, 90.0),
    ("wikiann", "f1"): (62.2, 61.2, 65.4, 50.5, 55.7, 58.5, 65.5, 69.2),
    ("xquad", "f1"): (64.5, 59.8, 76.6, 58.1, 67.0, 77.8, 79.5, 82.5),
    ("xquad", "em"): (None, None, 60.8, None, None, 61.5, 63.6, 66.8),
    ("mlqa", "f1"): (61.4, 48.5, 71.6, 54.6, 64.6, 71.2, 73.5, 76.0),
    ("mlqa", "em"): (None, None, None, None, None, 51.7, 54.4, 57.4),
    ("tydiqa", "f1"): (59.7, 43.6, 65.1, 36.4, 59.1, 68.4, 77.8, 82.0),
    ("xnli_translate_train", "accuracy"): (None, None, None, 64.7, 75.9, 81.8, 84.8, 87.8),
    ("pawsx_translate_train", "accuracy"): (None, None, None, 79.9, 89.3, 91.2, 91.0, 91.5),
}
_TASK_BY_VARIANT = {
    "glue_mnli": "glue_mnli_matched",
    "squad_old_padding": "squad",
    "cnn_dailymail_uncased": "cnn_dailymail",
    "natural_questions_final": "natural_questions",
    "web_questions_final": "web_questions",
}


def get_nearest_model_size(config: ModelConfig | None) -> str:
    """Returns the T5 paper's size that is closest to `config`, or `Base` for None."""
    if config is None:
        return "Base"
    fallback_size = _SIZE_BY_D_MODEL.get(config.d_model, "Small")
    return _SIZE_BY_DIMENSIONS.get((config.d_model, config.d_ff), fallback_size)


def get_score(task: str, metric: str, size: str) -> float | None:
    """Returns the published value of `metric` on `task` for a model of `size`, or None."""
    scores = _SCORES.get((_TASK_BY_VARIANT.get(task, task), metric))
    return scores[list(_SIZE_BY_DIMENSIONS.values()).index(size)] if scores else None


def get_language_means(benchmark: str, size: str) -> dict[str, dict[str, float]]:
    """Returns `{model: {metric: mean over languages}}`, with the mT5 that matches T5's `size`."""
    size_index = list(_SIZE_BY_DIMENSIONS.values()).index(size)
    models = dict(enumerate(_ENCODERS))
    models[len(_ENCODERS) + size_index] = f"mT5-{_MT5_SIZES[size_index]}"
    means: dict[str, dict[str, float]] = {}
    for column, model in models.items():
        for (name, metric), values in _LANGUAGE_MEANS.items():
            if name == benchmark and (value := values[column]) is not None:
                means.setdefault(model, {})[metric] = value
    return means
