"""A field that is left out of the JSON while it is None, as in `reason: OmittedIfNone[str] = None`."""

from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

OmittedIfNone = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
