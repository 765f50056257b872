"""Building a reply from a record that has many of its fields."""

from typing import TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)


def reply_from(record: object, model: type[M], /, **fields: object) -> M:
    """Each field that is not given is the record's attribute of that name. A missing attribute is an error."""
    copied = {name: getattr(record, name) for name in model.model_fields if name not in fields}
    return model(**copied, **fields)
