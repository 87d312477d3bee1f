// graphile-worker, with one UPDATE by primary key for each job. It prints the jobs a second.
// Usage: node peer.mjs URL COUNT CONNECTIONS CONCURRENCY LOCAL_QUEUE

import { EventEmitter, once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import { Logger, makeWorkerUtils, run } from "graphile-worker";

const [connectionString, ...numbers] = process.argv.slice(2);
const [total, connections, concurrentJobs, size] = numbers.map(Number);
const logger = new Logger(() => (level, message) => level === "error" && console.error(message));

const utils = await makeWorkerUtils({ connectionString, logger });
const query = (text, values) => utils.withPgClient((client) => client.query(text, values));
await utils.migrate();
for (let added = 0; added < total; added += 1000) {
  const job = (_, index) => ({ identifier: "cancel", payload: { order: added + index } });
  await utils.addJobs(Array.from({ length: Math.min(1000, total - added) }, job));
}
await query("VACUUM ANALYZE graphile_worker._private_jobs");
await query("CHECKPOINT");

const events = new EventEmitter();
const update = { name: "update", text: "UPDATE orders SET changes = changes + 1 WHERE id = $1" };
let [began, handled] = [0, 0];

async function cancel({ order }, { withPgClient }) {
  began ||= performance.now();
  await withPgClient((client) => client.query({ ...update, values: [order] }));
  if (++handled === total) events.emit("handled");
}

const worker = {
  connectionString,
  concurrentJobs,
  // One more, as one of them only listens for new jobs.
  maxPoolSize: connections + 1,
  localQueue: { size },
  completeJobBatchDelay: 50,
  failJobBatchDelay: 50,
};
const [runner] = await Promise.all([
  run({ taskList: { cancel }, logger, preset: { worker } }),
  once(events, "handled"),
]);
// It ends when the database has recorded every job as completed.
while ((await query("SELECT 1 FROM graphile_worker._private_jobs LIMIT 1")).rowCount > 0) await sleep(2);
console.log((total / (performance.now() - began)) * 1000);

await runner.stop();
await query("DROP SCHEMA graphile_worker CASCADE");
await utils.release();
