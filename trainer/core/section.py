"""What all sections of the config have in common."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _read_count(value: Any) -> Any:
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
    return {} if word == "true" else None if word == "false" else section


def without_nulls(entries: Any) -> Any:
    """Let an override such as `features.age=null` take an entry away."""
    if not isinstance(entries, dict):
        return entries
    return {name: entry for name, entry in entries.items() if entry is not None}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}
