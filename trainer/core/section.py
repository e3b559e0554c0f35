"""The base class of the config's sections, and the types and validators that their keys share."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from trainer.core.errors import UserError, suggest


def _read_count(value: Any) -> Any:
    """Accept 2e6 as a whole number, and refuse 2.000, which may mean two or two thousand."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(\.\d{3})+", value):
        raise ValueError(f"{value} is ambiguous. Write it without the point.")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return Decimal(value)
    return value


# A positive whole number, which may be written 2000000, 2_000_000 or 2e6.
Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_read_count)]
# The same, or zero.
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_read_count)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


def listed(value: Any) -> Any:
    """Let a single value stand for a list of one."""
    return [value] if isinstance(value, str) else value


def switched(section: Any) -> Any:
    """Let `true` stand for a section with its defaults, and `false` for none."""
    word = str(section).lower() if isinstance(section, str | bool) else None
    if word == "true":
        return {}
    if word == "false":
        return None
    return section


def without_nulls(entries: Any) -> Any:
    """Let an override such as `features.age=null` take an entry away."""
    if not isinstance(entries, dict):
        return entries
    return {name: entry for name, entry in entries.items() if entry is not None}


class Section(BaseModel):
    """An immutable part of the config. It refuses unknown keys, and reads null as the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        # An unknown key stays even if it is null, so that it is still refused.
        return {
            key: value
            for key, value in values.items()
            if value is not None or key not in cls.model_fields
        }

    @classmethod
    def checked(cls, spell: Callable[[str], str], **given: Any) -> Self:
        """Build the section, or raise a `UserError`. `spell` gives a name as the user types it."""
        try:
            return cls(**given)
        except ValidationError as error:
            detail = error.errors()[0]
            name = spell(str(detail["loc"][0]))
            if detail["type"] == "missing":
                raise UserError(f"{name} is missing.") from None
            if detail["type"] == "extra_forbidden":
                hint = suggest(str(detail["loc"][0]), cls.model_fields)
                raise UserError(f"{name} is not a setting. {hint}") from None
            problem = detail["msg"].removeprefix("Value error, ").replace("Input ", "it ")
            raise UserError(f"{name}: {problem}, not {detail['input']!r:.60}.") from None
