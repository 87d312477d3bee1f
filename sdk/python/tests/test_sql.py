"""`ondue.sql`, through the test double."""

import enum
import random
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest

from ondue import Fail, Retry, sql
from ondue._values import to_json
from ondue.testing import Answer, Daemon, Statement

ID = 2**63 - 1


def willing(dialect="postgres"):
    """A daemon on which every statement succeeds."""
    return Daemon(databases={"shop": dialect}, answers=[Answer(count=1)] * 100)


def sent(statement, parameters, dialect="postgres"):
    daemon = willing(dialect)
    daemon.run(lambda task: sql.execute(statement, parameters).rowcount)
    return daemon.statements[0].text, daemon.statements[0].parameters


def cause(daemon, handler):
    with pytest.raises(Retry) as retry:
        daemon.run(handler)
    return retry.value.__cause__


def kept(daemon):
    return [statement.text for statement in daemon.committed]


@pytest.mark.parametrize(
    ("statement", "parameters", "text", "values"),
    [
        ("a = %s AND b = %s", (1, "x"), "a = $1 AND b = $2", (1, "x")),
        ("%(a)s, %(b)s, %(a)s", {"a": 1, "b": 2, "c": 3}, "$1, $2, $1", (1, 2)),
        ("LIKE 'a%%' %% 2 % 3 LIKE 'b%', %s", [1], "LIKE 'a%' % 2 % 3 LIKE 'b%', $1", (1,)),
        ("LIKE '%s%%'", None, "LIKE '%s%%'", ()),
        ("a = $1", [1], "a = $1", (1,)),
        (
            "-- it's %s\n%s /* ' */, $q$'$q$, E'\\'', '\\', %s",
            [1, 2],
            "-- it's %s\n$1 /* ' */, $q$'$q$, E'\\'', '\\', $2",
            (1, 2),
        ),
        ("a IN %s OR a not in (%s)", [[1, 2], (3, 4)], "a IN ($1, $2) OR a not in ($3, $4)", (1, 2, 3, 4)),
        ("(a, b) IN %s", [[(1, 2), (3, 4)]], "(a, b) IN (($1, $2), ($3, $4))", (1, 2, 3, 4)),
        ("a = ANY(%s)", [[1, None, 'b"\\']], "a = ANY($1)", ('{"1",NULL,"b\\"\\\\"}',)),
        (
            "%s::int[], CAST(%s AS text[]), %s",
            [[], [["a"]], sql.Array([b"\1"])],
            "$1::int[], CAST($2 AS text[]), $3",
            ("{}", '{{"a"}}', '{"\\\\x01"}'),
        ),
        ("doc = %(v)s OR a = ANY(%(v)s)", {"v": []}, "doc = $1 OR a = ANY($2)", ([], "{}")),
        ("now() - %s", [-timedelta(days=1, seconds=1)], "now() - $1::interval", ("-1 days -0:00:01.000000",)),
    ],
)
def test_placeholders_become_those_of_postgres(statement, parameters, text, values):
    assert sent(statement, parameters) == (text, values)


def test_placeholders_become_those_of_mysql():
    statement = "'\\'' `'` # '\n%(a)s, %(a)s IN %(b)s"
    assert sent(statement, {"a": 1, "b": [2]}, "mysql") == ("'\\'' `'` # '\n?, ? IN (?)", (1, 1, 2))


@pytest.mark.parametrize(
    ("statement", "parameters", "kind", "words"),
    [
        ("%s, %s", [1], sql.ProgrammingError, "has 2 of %s, but was given 1"),
        ("%s", "a", sql.ProgrammingError, "not str"),
        ("%s", {"a": 1}, sql.ProgrammingError, "With a dict, write %(name)s"),
        ("%(a)s", [1], sql.ProgrammingError, "takes its value from a dict"),
        ("%(a)s", {}, sql.ProgrammingError, "no parameter is named 'a'"),
        ("a = %d", [1], sql.ProgrammingError, "%d is not a placeholder"),
        ("interval '%s days'", [1], sql.ProgrammingError, "inside quotes"),
        ("a IN %s", [[]], sql.ProgrammingError, "no empty list"),
        ("%s", [object()], sql.ProgrammingError, "cannot be of type object"),
        ("%s", ["\ud800"], sql.DataError, "surrogates"),
        ("%s", [{"a": Decimal("NaN")}], sql.DataError, "NaN has no JSON form"),
        ("%s", [sql.Array("abc")], sql.DataError, "not from a str"),
    ],
)
def test_a_bad_statement_is_not_sent(statement, parameters, kind, words):
    daemon = willing()
    error = cause(daemon, lambda task: sql.connect().execute(statement, parameters))
    assert (type(error), words in str(error), daemon.statements) == (kind, True, [])


def test_each_type_goes_both_ways():
    row = (None, True, ID, -ID - 1, 0.1, Decimal("1.50"), "é", b"\0", UUID(int=1), date(1, 1, 1), time(0, 0, 0, 1))
    row += (datetime(2027, 3, 1), datetime(2027, 3, 1, tzinfo=UTC), {"a": [ID, Decimal("0.1000000000000000000001")]})

    def handle(task):
        cursor = sql.execute("SELECT " + "%s" * len(row), row)
        assert repr(cursor.fetchall()) == repr([row])
        assert [column[1] for column in cursor.description][4:10:2] == [sql.NUMBER, sql.STRING, "uuid"]

    daemon = Daemon().answer({str(at): value for at, value in enumerate(row)})
    daemon.run(handle)
    assert repr(daemon.statements[0].parameters) == repr(row)


def test_a_value_that_the_contract_has_no_case_for_keeps_its_meaning():
    size, colour = enum.IntEnum("size", "small"), enum.Enum("colour", {"red": "r"}, type=str)
    old = datetime(1900, 1, 1, tzinfo=timezone(timedelta(seconds=1172)))
    _, values = sent("%s %s %s %s %s", [2**64, size.small, colour.red, old, sql.Json("a")])
    assert repr(values) == repr((Decimal(2**64), 1, "r", old.astimezone(UTC), "a"))


def test_any_json_keeps_its_digits():
    draw = random.Random(1)

    def document(depth):
        leaves = [None, True, '"\\é', draw.getrandbits(70), Decimal(f"{draw.getrandbits(99)}e-{draw.randrange(1, 50)}")]
        if depth == 0:
            return draw.choice(leaves)
        items = [document(draw.randrange(depth)) for _ in range(draw.randrange(4))]
        return draw.choice([items, {f'"{at}': item for at, item in enumerate(items)}])

    for value in (document(4) for _ in range(500)):
        assert repr(sql.read_json(to_json(value))) == repr(value)


def test_a_cursor_fetches_counts_and_closes():
    def handle(task):
        with sql.connect() as connection, connection.cursor() as cursor:
            assert (cursor.rowcount, cursor.description) == (-1, None)
            cursor.execute("SELECT n")
            assert (cursor.rowcount, cursor.description[0].name, len(cursor.description[0])) == (5, "n", 7)
            assert (cursor.fetchone(), cursor.fetchmany(), cursor.fetchmany(2)) == ((0,), [(1,)], [(2,), (3,)])
            assert (list(cursor), cursor.fetchone(), cursor.fetchall()) == ([(4,)], None, [])
            assert cursor.execute("SELECT nothing").fetchone() is None
            cursor.executemany("INSERT %s", iter([[1], [2]]))
            assert (cursor.rowcount, cursor.lastrowid) == (3, 9)
            with pytest.raises(sql.ProgrammingError, match="nothing to fetch"):
                cursor.fetchone()
        for use in (cursor.fetchall, connection.cursor, connection.commit):
            with pytest.raises(sql.InterfaceError, match="closed"):
                use()

    daemon = Daemon().answer(*({"n": n} for n in range(5))).answer().answer(count=1).answer(count=2, last_insert_id=9)
    daemon.run(handle)
    assert daemon.committed[-1] == Statement("test", "INSERT $1", (2,))


@pytest.mark.parametrize(
    ("sqlstate", "number", "kind"),
    [
        ("23505", None, sql.IntegrityError),
        ("22003", None, sql.DataError),
        ("42P01", None, sql.ProgrammingError),
        ("0A000", None, sql.NotSupportedError),
        ("54000", None, sql.OperationalError),
        ("HY000", 3819, sql.IntegrityError),
        ("45000", 1644, sql.DatabaseError),
    ],
)
def test_an_error_has_the_class_of_its_sqlstate(sqlstate, number, kind):
    error = cause(Daemon(answers=[sql.Error("no", sqlstate, number)]), lambda task: sql.execute("x"))
    assert (type(error), error.sqlstate, error.number) == (kind, sqlstate, number)
    assert str(error) == f"no (SQLSTATE {sqlstate})"


@pytest.mark.parametrize(
    ("databases", "name", "words"),
    [({}, None, "grants no database"), ({"a": "mysql", "b": "mysql"}, None, "a, b"), ({"a": "mysql"}, "b", "It has a")],
)
def test_a_database_that_is_not_granted_is_named(databases, name, words):
    error = cause(Daemon(databases=databases), lambda task: sql.execute("x", database=name))
    assert (error.sqlstate, words in str(error)) == ("3D000", True)


def test_work_is_kept_only_if_the_attempt_is_done():
    connection = sql.connect()

    def handle(task):
        connection.rollback()
        connection.execute("committed")
        connection.commit()
        connection.execute("left open")
        if task.param:
            raise Fail("no")

    daemon = willing()
    with pytest.raises(Fail):
        daemon.run(handle, True)
    assert kept(daemon) == []
    daemon.run(handle, False)
    assert kept(daemon) == ["committed", "left open"]


def test_an_error_on_postgres_must_be_rolled_back():
    def handle(task):
        connection = sql.connect()
        with pytest.raises(sql.IntegrityError):
            connection.execute("refused")
        with pytest.raises(sql.InternalError):
            connection.commit()
        if task.param:
            connection.rollback()
            connection.execute("after")

    with pytest.raises(Retry, match="did not roll back"):
        Daemon().refuse("23505").run(handle, False)
    daemon = Daemon().refuse("23505").answer(count=1)
    daemon.run(handle, True)
    assert kept(daemon) == ["after"]


@pytest.mark.parametrize(("query", "is_done"), [("SELECT count(*) FROM a", True), ("SELECT restock(1)", False)])
def test_a_connection_that_only_read_may_close_after_another_wrote(query, is_done):
    def handle(task):
        reader = sql.connect()
        reader.execute(query)
        sql.execute("written")
        reader.close()

    daemon = willing()
    if is_done:
        daemon.run(handle)
        assert kept(daemon) == [query, "written"]
    else:
        assert isinstance(cause(daemon, handle), sql.NotSupportedError)


def test_however_connections_take_turns_the_right_work_is_kept_or_the_attempt_is_not_done():
    draw, done = random.Random(1), 0

    def handle(task):
        connections = [sql.connect() for _ in range(3)]
        pending = {connection: [] for connection in connections}
        for step in range(12):
            connection, action = draw.choice(connections), draw.choice(["write", "read", "commit", "rollback"])
            if action == "write":
                connection.execute(str(step))
                pending[connection].append(str(step))
                expected.append(str(step))
            elif action == "read":
                connection.execute("SELECT 1")
            elif action == "commit":
                connection.commit()
                pending[connection] = []
            else:
                with suppress(sql.NotSupportedError):
                    connection.rollback()
                expected[:] = [text for text in expected if text not in pending[connection]]
                pending[connection] = []

    for _ in range(2000):
        daemon, expected = willing(), []
        try:
            daemon.run(handle)
        except Retry as retry:
            assert "another connection" in retry.reason
        else:
            assert [text for text in kept(daemon) if text != "SELECT 1"] == expected
            done += 1
    assert 1000 < done < 2000
