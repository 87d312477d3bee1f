"""SQLAlchemy 2 on the manifest's databases. The project lists `sqlalchemy` among its dependencies."""

from typing import Any, Literal

import sqlalchemy
from sqlalchemy.dialects import registry

from . import _mysql, _postgres

__all__ = ["create_engine"]

_DIALECTS = {"postgresql": _postgres.Dialect, "mysql": _mysql.Dialect}
for _name, _dialect in _DIALECTS.items():
    registry.register(f"{_name}.ondue", _dialect.__module__, _dialect.__name__)


def create_engine(
    dialect: Literal["postgresql", "mysql"], database: str | None = None, **options: Any
) -> sqlalchemy.Engine:
    """Call it at a module's top level. `"mysql"` serves MariaDB too, and `options` are SQLAlchemy's own.

    The dialect is named because the engine is made at build time, when there is no manifest to ask.
    """
    if dialect not in _DIALECTS:
        raise ValueError('the dialect must be "postgresql" or "mysql". The database\'s URL belongs in the manifest')
    return sqlalchemy.create_engine(sqlalchemy.URL.create(f"{dialect}+ondue", database=database), **options)
