"""Typed rows. A table is declared once, as a class with `Mapped` fields, and that class is the type of its rows.

No ORM session is used. At run time a row is SQLAlchemy's read-only `Row`, which has the same attributes.
"""

from typing import TypeVar, cast

from sqlalchemy import Connection, Executable, Table
from sqlalchemy.orm import DeclarativeBase

R = TypeVar("R", bound=DeclarativeBase)


def table_of(row_type: type[DeclarativeBase]) -> Table:
    return cast(Table, row_type.__table__)


def one_row(sql: Connection, row_type: type[R], statement: Executable) -> R:
    return cast(R, sql.execute(statement).one())


def first_row(sql: Connection, row_type: type[R], statement: Executable) -> R | None:
    return cast(R | None, sql.execute(statement).first())


def all_rows(sql: Connection, row_type: type[R], statement: Executable) -> list[R]:
    return cast(list[R], sql.execute(statement).all())
