"""Column types that behave alike on SQLite and PostgreSQL."""

from datetime import datetime
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Integer,
    String,
    TypeDecorator,
)

from evomesh.core.clock import as_utc

Int64 = BigInteger().with_variant(Integer(), "sqlite")  # only INTEGER counts up by itself there
Str = String().with_variant(String(collation="C"), "postgresql")  # ordered by bytes, whatever the server's locale


class UtcTime(TypeDecorator[datetime]):
    """SQLite forgets time zones."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return as_utc(value) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return as_utc(value) if value else None


class ModelJson(TypeDecorator[object]):
    """A JSON column that is written and read as a pydantic type. A new field needs a default, for the stored rows."""

    impl = JSON
    cache_ok = True

    def __init__(self, model: Any, *, none_as_null: bool = False) -> None:
        super().__init__(none_as_null=none_as_null)
        self.model = model  # SQLAlchemy builds its cache key from this
        self._adapter: TypeAdapter[object] = TypeAdapter(model)

    def process_bind_param(self, value: object, dialect: Dialect) -> object:
        return None if value is None else self._adapter.dump_python(value)

    def process_result_value(self, value: object, dialect: Dialect) -> object:
        return None if value is None else self._adapter.validate_python(value)
