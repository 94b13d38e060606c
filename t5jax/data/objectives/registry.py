"""The registry of objectives, keyed by name."""

import importlib

from t5jax.data.objectives.spec import DEFAULT_NOISE_DENSITY, ObjectiveSpec

# Modules of this package. Each has `OBJECTIVES`, a sequence of `ObjectiveSpec`.
_MODULE_NAMES = (
    "language_modelling",
    "iid",
    "ul2",
    "salient_spans",
    "masked_tokens",
    "sentence_noise",
    "back_translation",
)

# `SpanCorruption` is also a group of settings, so `ObjectiveOptions` holds an instance.
_SPAN_CORRUPTION = ObjectiveSpec(
    "span_corruption",
    lambda options: options.span_corruption,
    noise_density=DEFAULT_NOISE_DENSITY,
    settings=("span_corruption",),
    infill_prefix="",
)


def _load_specs() -> dict[str, ObjectiveSpec]:
    specs = {_SPAN_CORRUPTION.name: _SPAN_CORRUPTION}
    for module_name in _MODULE_NAMES:
        for spec in importlib.import_module(f"{__package__}.{module_name}").OBJECTIVES:
            if specs.setdefault(spec.name, spec) is not spec:
                raise ValueError(f"{module_name} redefines the objective {spec.name!r}.")
    return specs


OBJECTIVES = _load_specs()
