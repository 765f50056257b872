"""Column types that behave alike on SQLite and PostgreSQL."""

from datetime import datetime

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, String, TypeDecorator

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
