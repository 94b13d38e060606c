"""The base of every settings group: a frozen, typed dataclass, validated on construction."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, cast, dataclass_transform

import pydantic

from t5jax.errors import UserError, format_suggestions

PositiveInt = Annotated[int, pydantic.Field(gt=0)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0)]
PositiveFloat = Annotated[float, pydantic.Field(gt=0)]
NonNegativeFloat = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, pydantic.Field(min_length=1)]
WORD_LIST_VALIDATOR = pydantic.BeforeValidator(
    lambda value: value.replace(",", " ").split() if isinstance(value, str) else value
)
"""Parses a string of comma- or space-separated names into a sequence."""


class MissingSettingError(UserError):
    """A required setting is not set."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings[T](cls: type[T]) -> type[T]:
    """Makes `cls` a frozen, hashable dataclass whose fields are validated against their types."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    validated_class = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)
    return cast(type[T], validated_class)


def validate_config[T](
    config_class: type[T], fields: Mapping[str, Any], get_display_name: Callable[[str], str] = str
) -> T:
    """Returns `config_class(**fields)`, and converts a validation error into one message.

    Args:
        config_class: a class decorated with `settings`.
        fields: the values, by field name.
        get_display_name: maps a field name to the flag or macro that the message names.

    Raises:
        MissingSettingError: if a required field is not in `fields`.
        UserError: if a field is unknown, or its value is invalid.
    """
    try:
        return config_class(**fields)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
    if not detail["loc"]:
        raise UserError(f"{detail['msg'].removeprefix('Value error, ')}.")
    field = str(detail["loc"][0])
    if detail["type"] == "missing":
        raise MissingSettingError(f"{get_display_name(field)} is not set.")
    if detail["type"] == "unexpected_keyword_argument":
        raise UserError(
            f"There is no setting {field}.{format_suggestions(field, config_class.__annotations__)}"
        )
    requirement = detail["msg"].partition(" ")[2]  # Drops "Input" from "Input should be ...".
    message = f"{get_display_name(field)} cannot be {fields[field]!r}: it {requirement}."
    if fields[field] == "float16":
        message += " T5's activations overflow in float16; bfloat16 is as fast, and safe."
    raise UserError(message)
