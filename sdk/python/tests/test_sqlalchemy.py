"""SQLAlchemy on the test double. tests/tests/behaviour/sql_python.rs runs it on real servers."""

import random
from datetime import timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from ondue import Retry, sql
from ondue.sql._values import write
from ondue.sqlalchemy import create_engine
from ondue.sqlalchemy._postgres_text import read_array, read_interval
from ondue.testing import Daemon, Statement

orders = sa.table("orders", sa.column("id"), sa.column("status"))


@pytest.mark.parametrize(
    ("name", "dialect", "text"),
    [
        ("postgresql", "postgres", "DELETE FROM orders WHERE orders.id = $1"),
        ("mysql", "mysql", "DELETE FROM orders WHERE orders.id = ?"),
    ],
)
def test_only_what_a_session_commits_is_kept(name, dialect, text):
    engine = create_engine(name)

    def handle(task):
        session = Session(engine)
        session.execute(orders.delete().where(orders.c.id == 1))
        session.commit()
        session.execute(orders.delete().where(orders.c.id == 2))

    daemon = Daemon(databases={"shop": dialect}).answer(count=1).answer(count=1)
    daemon.run(handle)
    assert (len(daemon.statements), daemon.committed) == (2, [Statement("shop", text, (1,))])


def test_autocommit_is_the_only_isolation_level():
    def handle(task):
        with create_engine("postgresql").connect().execution_options(isolation_level=task.param) as connection:
            connection.execute(orders.delete())

    daemon = Daemon().answer(count=1)
    daemon.run(handle, "AUTOCOMMIT")
    assert len(daemon.committed) == 1
    with pytest.raises(Retry, match="Invalid value 'SERIALIZABLE'"):
        daemon.run(handle, "SERIALIZABLE")


def test_an_engine_for_the_wrong_database_says_so():
    with pytest.raises(ValueError, match="URL belongs in the manifest"):
        create_engine("postgresql://localhost/shop")
    with pytest.raises(Retry, match="the engine is for mysql, but the database is postgres"):
        Daemon().run(lambda task: create_engine("mysql").connect())


def test_any_array_of_text_is_read_as_it_was_written():
    draw = random.Random(1)

    def item():
        return draw.choice([None, "NULL", "".join(draw.choices('{},"\\ a\né', k=draw.randrange(5)))])

    for _ in range(500):
        width = draw.randrange(4)
        items = draw.choice([[item() for _ in range(width)], [[item() for _ in range(width)] for _ in range(2)]])
        assert read_array(write(sql.Array(items), "postgres")[1], str) == items
    assert read_array("[0:1]={5,NULL}", int) == [5, None]


def test_an_interval_is_read_or_refused():
    assert read_interval("1 year -2 mons +3 days -04:05:06.5") == timedelta(days=308, hours=-4, seconds=-306.5)
    assert read_interval("100:00:00.000001") == timedelta(hours=100, microseconds=1)
    with pytest.raises(sql.DataError, match="IntervalStyle"):
        read_interval("P1D")
