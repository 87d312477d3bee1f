"""PEP 249's exceptions, and which of them a SQLSTATE belongs to."""


class Warning(Exception):
    """PEP 249 asks for it. Nothing raises it."""


class Error(Exception):
    """`sqlstate` is `None` if the SDK itself found the fault. `number` is MySQL's, and `constraint` PostgreSQL's."""

    def __init__(
        self, message: str, sqlstate: str | None = None, number: int | None = None, constraint: str | None = None
    ) -> None:
        super().__init__(message if sqlstate is None else f"{message} (SQLSTATE {sqlstate})")
        self.message = message
        self.sqlstate = sqlstate
        self.number = number
        self.constraint = constraint


class InterfaceError(Error):
    """A connection or a cursor was used after it was closed."""


class DatabaseError(Error):
    """The base of the rest, and the class of a SQLSTATE that fits none of them."""


class DataError(DatabaseError):
    """A value is out of range or malformed."""


class OperationalError(DatabaseError):
    """A limit, a lock or the state of the server stands in the way."""


class IntegrityError(DatabaseError):
    """A constraint would be violated."""


class InternalError(DatabaseError):
    """The state of the transaction does not allow the statement."""


class ProgrammingError(DatabaseError):
    """The statement or its parameters are wrong."""


class NotSupportedError(DatabaseError):
    """The server or ondue cannot do this."""


# A task's error begins with the class's full name, which should be the one that the handler knows it by.
for _kind in (Error, *Error.__subclasses__(), *DatabaseError.__subclasses__()):
    _kind.__module__ = "ondue.sql"

_SQLSTATE_CLASSES: dict[type[DatabaseError], str] = {
    DataError: "22",
    IntegrityError: "23",
    InternalError: "24 25 2B 2D 39 XX",
    NotSupportedError: "0A",
    OperationalError: "08 27 28 2F 38 3B 40 53 54 55 57 58 70 F0 HV HY",
    ProgrammingError: "07 20 21 26 34 3D 3F 42 44 P0",
}
_BY_SQLSTATE_CLASS = {prefix: kind for kind, prefixes in _SQLSTATE_CLASSES.items() for prefix in prefixes.split()}
# MySQL gives these a general SQLSTATE: a truncated value, a missing one, one of the wrong type, and a failed CHECK.
_BY_NUMBER: dict[int | None, type[DatabaseError]] = {
    1265: DataError,
    1364: IntegrityError,
    1366: DataError,
    3819: IntegrityError,
}


def classify(message: str, sqlstate: str, number: int | None, constraint: str | None) -> DatabaseError:
    kind = _BY_NUMBER.get(number) or _BY_SQLSTATE_CLASS.get(sqlstate[:2], DatabaseError)
    return kind(message, sqlstate, number, constraint)
