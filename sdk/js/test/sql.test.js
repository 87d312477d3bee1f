// SQL, through the test double. Kysely and the real servers are in tests/tests/behaviour/sql_js.rs.

import assert from "node:assert/strict";
import { test } from "node:test";

import { SqlError, sql } from "../src/index.js";
import { Daemon } from "../src/testing.js";

const ID = 1893456789012345679n;
const duplicate = () => new SqlError("duplicate key", { sqlstate: "23505", constraint: "orders_pkey" });
const texts = (daemon) => daemon.statements.map(({ text }) => text);
const answering = (settings) => new Daemon({ answers: Array(9).fill([]), ...settings });

/** The text and parameters of the one statement that `write` makes. */
async function sent(write, dialect = "postgres") {
  const daemon = answering({ databases: { shop: dialect } });
  await daemon.run(write);
  assert.equal(daemon.statements.length, 1);
  return [daemon.statements[0].text, daemon.statements[0].parameters];
}

test("values are bound in order, through fragments and lists, in each dialect", async () => {
  const write = () => {
    const either = sql.join([sql`a = ${"'; --"}`, sql.fragment`b IN ${sql.list(new Set([1, ID]))}`], sql` OR `);
    return sql`SELECT ${null} FROM ${sql.identifier("s", 'x"`y')} WHERE ${either} ${sql.unsafe("LIMIT")} ${2}`;
  };
  const parameters = [null, "'; --", 1, ID, 2];
  assert.deepEqual(await sent(write), [
    'SELECT $1 FROM "s"."x""`y" WHERE a = $2 OR b IN ($3, $4) LIMIT $5',
    parameters,
  ]);
  assert.deepEqual(await sent(write, "mysql"), [
    'SELECT ? FROM `s`.`x"``y` WHERE a = ? OR b IN (?, ?) LIMIT ?',
    parameters,
  ]);
});

test("an array is a PostgreSQL array, and a plain object is JSON", async () => {
  const [, parameters] = await sent(
    () =>
      sql`${[
        [1, ID],
        [null, 'a"\\'],
      ]} ${{ id: ID }} ${sql.json([1])} ${2n ** 64n}`,
  );
  assert.deepEqual(parameters, [`{{1,${ID}},{NULL,"a\\"\\\\"}}`, { id: ID }, [1], "18446744073709551616"]);
});

test("rows are a plain array of objects, with the count beside them", async () => {
  const row = { id: ID, small: 7, at: new Date(5), raw: new Uint8Array([1]), tags: [ID], ["__proto__"]: null };
  const daemon = new Daemon()
    .answer([row])
    .answer({ count: 3, lastInsertId: ID })
    .answer([{ a: 1, b: "x" }]);
  await daemon.run(async () => {
    const [rows, changed] = [await sql`SELECT`, await sql`INSERT`];
    assert.deepEqual(rows, [row]);
    assert.deepEqual([rows.count, rows.columns, rows.lastInsertId], [1, Object.keys(row), undefined]);
    assert.deepEqual([changed.length, changed.count, changed.lastInsertId], [0, 3, ID]);
    assert.deepEqual(await sql`SELECT`.arrays(), [[1, "x"]]);
  });
  await assert.rejects(
    daemon.run(() => sql`DELETE`),
    /no answer left for: DELETE/,
  );
});

test("any instant keeps its microseconds, until it is moved", async () => {
  let seed = Number(process.env.SEED ?? 1);
  const below = (limit) => (seed = (seed * 48271 + 1) % 2147483647) % limit;
  for (let round = 0; round < 300; round++) {
    const ms = (below(3_000_000) - 700_000) * 86_400_000 + below(86_400_000);
    const digits = round % 3 ? String(1 + below(999)).padStart(3, "0") : "";
    const write = (time, zone) => new Date(time).toISOString().replace("Z", digits + zone);
    const date = sql.instant(write(ms + 19_800_000, "+05:30"));
    const [, [bound]] = await sent(() => sql`${date}`);
    assert.deepEqual([date.getTime(), bound.toJSON()], [ms, write(ms, "Z")]);
    date.setTime(1000);
    assert.equal(date.toISOString(), "1970-01-01T00:00:01.000Z");
  }
});

test("bad input is named, and nothing is sent", async () => {
  const mistakes = [
    [() => sql("SELECT 1"), /template tag/],
    [() => sql(["SELECT 1"]), /template tag/],
    [() => sql`${1} ${undefined}`, /parameter 2 is undefined.*sql\.test\.js/s],
    [() => sql`${[1, undefined]}`, /an element of parameter 1 is undefined/],
    [() => sql`${Number(ID)}`, /may have been rounded/],
    [() => sql`${new Date(NaN)}`, /invalid Date/],
    [() => sql`${Promise.resolve(1)}`, /is a Promise.*Await it/],
    [() => sql`${new Map()}`, /is a Map/],
    [() => sql`${"🎉".slice(1)}`, /surrogate/],
    [() => sql`name IN (${["a"]})`, /sql\.list/],
    [() => sql`VALUES ${sql.list([])}`, /empty sql\.list/],
    [() => sql`'\1'`, /backslash/],
    [() => sql`${1} ${sql.unsafe("$1", [2])}`, /cannot follow other parameters/],
    [() => sql.list("abc"), /not string/],
    [() => sql.join([1, 2], " OR "), /must be a fragment/],
    [() => sql.decimal("1,5"), /not a decimal/],
    [() => sql.instant("2027-02-30T00:00:00Z"), /not an instant/],
    [() => sql.instant("2027-02-01T00:00:00"), /not an instant/],
    [() => sql`${[1]}`, /MySQL has none/, { main: "mysql" }],
    [() => sql`SELECT`, /no \[databases\.NAME\] \(SQLSTATE 3D000\)/, {}],
    [() => sql`SELECT`, /several databases \(a, b\)/, { a: "mysql", b: "mysql" }],
    [() => sql.database("b")`SELECT`, /no \[databases\.b\], only main/],
  ];
  for (const [handle, message, databases = { main: "postgres" }] of mistakes) {
    const daemon = answering({ databases });
    await assert.rejects(daemon.run(handle), { name: "Retry", message });
    assert.deepEqual(daemon.statements, []);
  }
});

test("a statement runs once in each attempt, on the database that it names", async () => {
  const statement = sql.database("b")`SELECT ${1}`;
  const daemon = answering({ databases: { a: "postgres", b: "mysql" } });
  for (let run = 0; run < 2; run++) await daemon.run(() => Promise.all([statement, statement]));
  assert.deepEqual(daemon.statements, Array(2).fill({ database: "b", text: "SELECT ?", parameters: [1] }));
});

test("SQL that is not awaited fails the attempt", async () => {
  const several = async () => {
    for (let count = 0; count < 5; count++) await sql`UPDATE`;
  };
  const mistakes = [
    [() => void sql`UPDATE`, /never awaited.*sql\.test\.js/s],
    [async () => [1].map((id) => sql`UPDATE ${id}`).length, /never awaited/],
    [async () => void several().catch(() => {}), /without awaiting the code that runs: UPDATE/],
    [() => void several().catch(() => {}), /without awaiting the code that runs: UPDATE/],
    [() => void sql.savepoint(() => new Promise(() => {})), /savepoint .* was open/],
    [() => void sql`${undefined}`.catch(() => {}), /without awaiting a statement that failed.*is undefined/s],
  ];
  for (const [handle, message] of mistakes) await assert.rejects(answering().run(handle), { name: "Retry", message });
  assert.equal(await answering().run(() => void sql.fragment`AND unused`), undefined);
});

test("a savepoint is released, or rolled back if its work throws", async () => {
  const daemon = new Daemon().answer(duplicate()).answer({ count: 1 });
  const result = await daemon.run(() =>
    sql.savepoint(async (sql) => {
      const constraint = await sql.savepoint((sql) => sql`INSERT`).catch((error) => error.constraint);
      return [constraint, (await sql`UPDATE`).count];
    }),
  );
  assert.deepEqual(result, ["orders_pkey", 1]);
  assert.deepEqual(texts(daemon), [
    "SAVEPOINT sdk_savepoint_1",
    "SAVEPOINT sdk_savepoint_2",
    "INSERT",
    "ROLLBACK TO SAVEPOINT sdk_savepoint_2",
    "RELEASE SAVEPOINT sdk_savepoint_2",
    "UPDATE",
    "RELEASE SAVEPOINT sdk_savepoint_1",
  ]);
});

test("a statement cannot run in a savepoint that it is no part of", async () => {
  const mistakes = [
    [() => Promise.all([sql.savepoint((sql) => sql`INSERT`), sql`UPDATE`]), /not part of it/],
    [() => sql.savepoint(() => sql`UPDATE`), /not part of it/],
    [async () => (await sql.savepoint((sql) => sql))`UPDATE`, /savepoint has ended/],
  ];
  for (const [handle, message] of mistakes) {
    const daemon = answering();
    await assert.rejects(daemon.run(handle), { message });
    assert.ok(!texts(daemon).includes("UPDATE"));
  }
});

test("an error that is caught outside a savepoint aborts PostgreSQL's transaction, and not MySQL's", async () => {
  const handle = async () =>
    (await Promise.allSettled([sql`INSERT`, sql`INSERT`])).map(({ reason }) => reason.sqlstate);
  const daemon = (dialect) => new Daemon({ databases: { shop: dialect }, answers: [duplicate(), duplicate()] });
  await assert.rejects(daemon("postgres").run(handle), { name: "Retry", message: /aborted the transaction/ });
  assert.deepEqual(await daemon("mysql").run(handle), ["23505", "23505"]);
});
