// Uses the `sql` tag and Kysely as an author would. The `param` names a scenario of tests/tests/behaviour/sql_js.rs.

import { Kysely, type Generated } from "kysely";
import { Fail, SqlError, sql, type Task } from "ondue-sdk";
import { OndueDialect } from "ondue-sdk/kysely";

type Item = { id: Generated<number>; name: string; stock: number };
type Sample = { big: bigint; price: string; at: Date; local_at: string; day: string; doc: object; raw: Uint8Array };

const db = new Kysely<{ items: Item; samples: Sample }>({ dialect: new OndueDialect() });

const add = (name: string, to = sql) => to`INSERT INTO items (name, stock) VALUES (${name}, 1)`;
const insert = (name: string, to = db) => to.insertInto("items").values({ name, stock: 1 }).executeTakeFirstOrThrow();

async function names(filter = sql.fragment``): Promise<string[]> {
  const rows = await sql<{ name: string }>`SELECT name FROM ${sql.identifier("items")} ${filter} ORDER BY id`;
  return rows.map(({ name }) => name);
}

function details(error: unknown): unknown {
  if (!(error instanceof SqlError)) throw error;
  return [error.sqlstate, error.constraint ?? error.number];
}

const scenarios: Record<string, () => unknown> = {
  async copy() {
    const [row] = await sql<Sample>`SELECT * FROM samples`;
    if (!row) throw new Fail("there is no sample");
    await sql`INSERT INTO samples VALUES ${sql.list(Object.values(row))}`;
    await db.insertInto("samples").values(row).execute();
    const same = await sql`SELECT 1 FROM samples WHERE big = ${row.big} AND at = ${row.at} AND raw = ${row.raw}`;
    return { ...row, raw: [...row.raw], isDate: row.at instanceof Date, same: same.count };
  },

  async template() {
    const rows = ["a", "b", "it's ? $1"].map((name) => sql.list([name, 1]));
    const added = await sql`INSERT INTO items (name, stock) VALUES ${sql.join(rows)}`;
    const updated = await sql`UPDATE items SET stock = stock + ${2} WHERE name <> ${"b"}`;
    const duplicate = await sql.savepoint((sql) => Promise.all([add("undone", sql), add("a", sql)])).catch(details);
    await sql.database("shop").savepoint(async (sql) => {
      await add("kept", sql);
      await sql.savepoint((sql) => add("kept", sql)).catch(details);
    });
    return {
      counts: [added.count, updated.count],
      lastInsertId: added.lastInsertId ?? null,
      duplicate,
      listed: await names(sql`WHERE stock = ${3} AND name IN ${sql.list(["b", "it's ? $1"])}`),
      inNone: await names(sql`WHERE id IN ${sql.list([])}`),
      notInNone: await names(sql`WHERE id NOT IN ${sql.list([])}`),
    };
  },

  async arrays() {
    const texts = ['a"b', "c\\d", "NULL", null, "", "{e,f}"];
    const [row] = await sql`
      SELECT to_json(${texts}::text[]) AS texts, ${-(2n ** 63n)} = ANY(${[1, -(2n ** 63n)]}) AS found,
        1 = ANY(${[]}) AS empty, (${[new Uint8Array([0, 255])]}::bytea[])[1] = '\\x00ff' AS bytes`;
    const asJson = await sql.savepoint((sql) => sql`SELECT ${[]}::jsonb`).catch(String);
    return { ...row, asJson };
  },

  async kysely() {
    const first = await insert("k1");
    const updated = await db.updateTable("items").set({ stock: 1 }).where("name", "in", ["k1"]).executeTakeFirst();
    const duplicate = await db
      .transaction()
      .execute(async (trx) => [await insert("undone", trx), await insert("k1", trx)])
      .catch(details);
    await db.transaction().execute((trx) => insert("k2", trx));

    const controlled = await db.startTransaction().execute();
    await insert("k3", controlled);
    const marked = await controlled.savepoint("mark").execute();
    await insert("undone", marked);
    await marked.rollbackToSavepoint("mark").execute();
    await marked.releaseSavepoint("mark").execute();
    await controlled.commit().execute();

    const deleted = await db.deleteFrom("items").where("name", "=", "k2").executeTakeFirst();
    return {
      insertId: first.insertId ?? null,
      counts: [first.numInsertedOrUpdatedRows, updated.numUpdatedRows, deleted.numDeletedRows],
      duplicate,
      rows: await db.selectFrom("items").select(["name", "stock"]).orderBy("id").limit(5).execute(),
      hasItems: (await db.introspection.getTables()).some(({ name }) => name === "items"),
    };
  },

  // More errors than the instance has handles, since each error waits for a timer.
  async manyErrors() {
    let errors = 0;
    for (let round = 0; round < 1500; round++) await sql.savepoint((sql) => add("same", sql)).catch(() => errors++);
    return errors;
  },

  async uncaught() {
    await add("x");
    await add("x");
  },
  forgotten: () => void add("x"),
  forgottenInKysely: () => void insert("x"),
  forgottenFailure: async () => ["x", "x"].forEach(async (name) => await add(name)),
  async leftOpen() {
    await insert("x", await db.startTransaction().execute());
  },
};

export default function handle(task: Task<string>): unknown {
  const scenario = scenarios[task.param];
  if (!scenario) throw new Fail(`no scenario is named ${task.param}`);
  return scenario();
}
