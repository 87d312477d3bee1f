"""An executor that uses SQL as an application would. Its `param` names a scenario, whose assertions fail the task."""

import enum
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, selectinload

from ondue import Fail, Task, sql
from ondue.sqlalchemy import create_engine

ENGINES = {"postgres": create_engine("postgresql"), "mysql": create_engine("mysql")}
SCENARIOS: dict[str, Callable[[], object]] = {}

BIG = 2**63 - 1
SAMPLE = {
    "id": BIG,
    "amount": Decimal("-12345678901234567890.1234567890"),
    "ratio": 0.1 + 0.2,
    "flag": True,
    "label": 'it\'s 100% \\ "🎉" %s ? $1',
    "raw": bytes(range(256)),
    "day": date(2027, 3, 1),
    "clock": time(9, 0, 0, 250),
    "wall": datetime(2027, 3, 1, 9, 0, 0, 999_999),
    "moment": datetime(2027, 3, 1, 9, 0, 0, 1, timezone(timedelta(hours=5, minutes=30))),
    "token": UUID("67e55044-10b1-426f-9247-bb680e5fe0c8"),
    "doc": {"id": BIG, "prices": [Decimal("19.99"), None], "name": "é"},
}


class Status(enum.Enum):
    unpaid = 1
    cancelled = 2


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[Status] = mapped_column(default=Status.unpaid)
    total: Mapped[Decimal]
    lines: Mapped[list["Line"]] = relationship(cascade="all, delete-orphan", order_by="Line.id")


class Line(Base):
    __tablename__ = "order_lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(sa.ForeignKey("orders.id"))
    item: Mapped[str]


marks = sa.Table("marks", Base.metadata, sa.Column("name", sa.String(40), primary_key=True))


def handle(task: Task[str]) -> object:
    return SCENARIOS[task.param]()


def scenario(function: Callable[[], object]) -> None:
    SCENARIOS[function.__name__] = function


def engine() -> sa.Engine:
    return ENGINES[sql.connect().dialect]


def same(found: object, expected: object) -> None:
    assert found == expected, f"found {found!r}, expected {expected!r}"


def raised(kind: type[Exception], action: Callable[[], object]) -> Any:
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def mark(connection: sql.Connection, name: str) -> None:
    connection.execute("INSERT INTO marks VALUES (%s)", [name])


@scenario
def values() -> None:
    with sql.connect() as connection, connection.cursor() as cursor:
        insert = f"INSERT INTO samples VALUES ({', '.join(f'%({name})s' for name in SAMPLE)})"
        empty = dict.fromkeys(SAMPLE) | {"id": -BIG - 1}
        same(cursor.executemany(insert, [SAMPLE, empty]).rowcount, 2)
        cursor.execute("SELECT * FROM samples WHERE id IN %s ORDER BY id DESC", [[BIG, -BIG - 1]])
        full, bare = (dict(zip(SAMPLE, row, strict=True)) for row in cursor)
        if isinstance(full["token"], str):
            full["token"] = UUID(full["token"])
        if isinstance(full["doc"], str):
            full["doc"] = sql.read_json(full["doc"])
        same((full, bare), (SAMPLE, empty))
        same(full["moment"].tzinfo, UTC)
        same(cursor.execute("SELECT %s", [2**64 + 1]).fetchone(), (2**64 + 1,))
        query = "SELECT amount + %(step)s, amount IN %(near)s FROM samples WHERE id > 0"
        near = [Decimal("-12345678901234567890.1234567891"), Decimal("0.5")]
        cursor.execute(query, {"step": Decimal("0.1"), "near": near})
        same(cursor.fetchone(), (Decimal("-12345678901234567890.0234567890"), False))
        if connection.dialect == "postgres":
            query = "SELECT count(*) FROM samples WHERE id = ANY(%s) AND label = ANY(%s) AND wall > %s - %s"
            parameters = [[1, BIG], [None, SAMPLE["label"]], SAMPLE["wall"], timedelta(microseconds=1)]
            same(cursor.execute(query, parameters).fetchone(), (1,))
            same(cursor.execute("SELECT %s::jsonb, 1 = ANY(%s)", [[], []]).fetchone(), ([], False))
        else:
            same(cursor.execute("INSERT INTO orders (id, status, total) VALUES (7, 'unpaid', 0)").lastrowid, 7)
            cursor.execute("DELETE FROM orders")


@scenario
def errors() -> None:
    connection = sql.connect()
    mark(connection, "before the errors")
    connection.commit()
    for kind, sqlstate, statement in [
        (sql.IntegrityError, "23", "INSERT INTO marks VALUES ('before the errors')"),
        (sql.DataError, "22", "INSERT INTO marks VALUES (repeat('x', 41))"),
        (sql.ProgrammingError, "42", "SELECT * FROM nowhere"),
        (sql.InternalError, "25", "COMMIT"),
    ]:
        same(raised(kind, lambda: connection.execute(statement)).sqlstate[:2], sqlstate)  # noqa: B023
        connection.rollback()
    mark(connection, "after the errors")


@scenario
def transactions() -> None:
    mark(sql.connect(), "left open")
    connection = sql.connect()
    mark(connection, "rolled back")
    connection.rollback()
    mark(connection, "committed")
    connection.commit()
    mark(connection, "closed")
    connection.close()
    # More than PostgreSQL has locks for, were the savepoints never released.
    connection = sql.connect()
    for _ in range(1500):
        connection.execute("UPDATE marks SET name = name WHERE name = 'committed'")
        connection.commit()


@scenario
def committed_then_failed() -> None:
    with sql.connect() as connection:
        mark(connection, "failed")
    raise Fail("after the commit")


@scenario
def impossible_rollback() -> None:
    outer = sql.connect()
    mark(outer, "outer")
    with sql.connect() as inner:
        mark(inner, "inner")
    raised(sql.NotSupportedError, outer.rollback)


@scenario
def orm() -> object:
    with Session(engine()) as session:
        order = Order(total=Decimal("12.50"), lines=[Line(item="tea"), Line(item="cup"), Line(item="pot")])
        session.add_all([order, Order(total=Decimal(1))])
        session.commit()

        def add_twice() -> None:
            with session.begin_nested():
                session.execute(marks.insert(), [{"name": "nested"}, {"name": "nested"}])

        order.status = Status.cancelled
        same(raised(sa.exc.IntegrityError, add_twice).orig.sqlstate[:2], "23")
        del order.lines[1]
        session.commit()
        order.total = Decimal(0)
        session.flush()

    with Session(engine()) as session:
        query = sa.select(Order).where(Order.status == Status.cancelled).options(selectinload(Order.lines))
        order = session.scalars(query.limit(5).with_for_update()).one()
        result = [order.total, [line.item for line in order.lines]]

    abandoned = Session(engine())
    abandoned.execute(marks.insert().values(name="abandoned"))
    return result


@scenario
def core() -> None:
    is_postgres = engine().name == "postgresql"
    with engine().begin() as connection:
        samples = sa.Table(
            "samples",
            sa.MetaData(),
            sa.Column("flag", sa.Boolean),
            sa.Column("token", sa.Uuid),
            sa.Column("doc", sa.JSON().with_variant(postgresql.JSONB(), "postgresql")),
            autoload_with=connection,
        )
        same([column.name for column in samples.primary_key], ["id"])
        row = SAMPLE | {"id": 1}
        connection.execute(samples.insert(), row)
        found = connection.execute(samples.select().where(samples.c.doc["name"].as_string() == "é", samples.c.id == 1))
        found_row = dict(found.mappings().one())
        same(found_row | {"ratio": None}, row | {"ratio": None})
        same(connection.scalar(sa.select(sa.type_coerce(samples.c.ratio, sa.Float)).filter_by(id=1)), row["ratio"])
        same(connection.scalar(sa.select(sa.func.concat("a", "%", "b"))), "a%b")
        same(connection.scalar(sa.text("SELECT 7 % 4 WHERE 'a%' LIKE :pattern"), {"pattern": "a%"}), 3)

        for _ in range(2):
            if is_postgres:
                connection.execute(postgresql.insert(marks).values(name="upsert").on_conflict_do_nothing())
            else:
                insert = mysql.insert(marks).values(name="upsert")
                connection.execute(insert.on_duplicate_key_update(name=insert.inserted.name))
        if is_postgres:
            postgres_types(connection, samples)


def postgres_types(connection: sa.Connection, samples: sa.Table) -> None:
    spans = [timedelta(), timedelta(days=400, microseconds=10), -timedelta(hours=30, seconds=1)]
    cases: list[tuple[Any, object]] = [(sa.Interval(), span) for span in spans]
    cases += [(sa.ARRAY(column.type), [SAMPLE[column.name], None]) for column in samples.c if column.name != "ratio"]
    cases += [(sa.ARRAY(sa.Interval), spans), (sa.ARRAY(sa.Enum(Status)), [Status.unpaid])]
    cases += [(sa.ARRAY(sa.Text), [["NULL", ""], ["{a,b}", " "]]), (sa.ARRAY(sa.Integer), [])]
    cases += [(sa.ARRAY(sa.Double), [SAMPLE["ratio"]]), (postgresql.JSONB(), "a string"), (sa.JSON(), [])]
    for kind, value in cases:
        same(connection.scalar(sa.select(sa.literal(value, kind))), value)
    is_wanted = samples.c.id == sa.any_(sa.literal([1, 2], sa.ARRAY(sa.Integer)))
    same(connection.execute(sa.select(sa.func.array_agg(samples.c.id)).where(is_wanted)).all(), [([1],)])
