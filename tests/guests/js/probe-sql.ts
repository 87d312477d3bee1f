// The probe's SQL steps. Values pass through JavaScript's own types, so what is a string there comes back as `text`.

import { Fail, SqlError, json, sql, type Parameter, type Task } from "ondue-sdk";

type Tagged = Record<string, unknown> | null;

export async function runSql(task: Task, step: unknown[]): Promise<unknown> {
  const [, statement, parameters, database] = step as [string, string, Tagged[]?, string?];
  const values = (parameters ?? []).map((value) => native(value, task));
  const rows = await (database ? sql.database(database) : sql).unsafe(statement, values).arrays();
  return {
    columns: rows.columns,
    rows: rows.map((row) => row.map(tagged)),
    count: rows.count,
    last_insert_id: rows.lastInsertId ?? null,
  };
}

export async function trySql(task: Task, step: unknown[]): Promise<unknown> {
  try {
    return await runSql(task, step);
  } catch (error) {
    if (!(error instanceof SqlError)) throw error;
    return { sqlstate: error.sqlstate, message: error.message };
  }
}

function native(parameter: Tagged, task: Task): Parameter {
  if (parameter === null) return null;
  const [tag, value] = Object.entries(parameter)[0] ?? [];
  const text = String(value);
  switch (tag) {
    case "boolean":
      return value === true;
    case "integer":
      return BigInt(text);
    case "float":
      return Number(value);
    case "bytes":
      return Uint8Array.from(text.match(/../g) ?? [], (pair) => parseInt(pair, 16));
    case "decimal":
      return sql.decimal(text);
    case "json":
      return sql.json(json.parse(text));
    case "instant":
      return sql.instant(text);
    case "text":
      return text.replaceAll("$id", () => task.id);
    case "uuid":
    case "date":
    case "time":
    case "datetime":
      return text;
    default:
      throw new Fail(`no SQL value is tagged ${tag}`);
  }
}

function tagged(value: unknown): Tagged {
  if (value === null) return null;
  if (typeof value === "boolean") return { boolean: value };
  if (typeof value === "string") return { text: value };
  if (typeof value === "bigint" || Number.isSafeInteger(value)) return { integer: String(value) };
  if (typeof value === "number") return { float: value };
  if (value instanceof Date) return { instant: value.toISOString().replace(/\.?0*Z$/, "Z") };
  if (value instanceof Uint8Array) {
    return { bytes: Array.from(value, (byte) => byte.toString(16).padStart(2, "0")).join("") };
  }
  return { json: json.stringify(value) };
}
