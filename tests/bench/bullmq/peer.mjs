// BullMQ for Node, measured as the benchmark measures ondue. It prints one number a line.
// Usage: [URL=...] node peer.mjs PORT MODE COUNT SETTING < PARAM
// The setting is the concurrency, unless the mode gives it another name.

import http from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

import { Queue, QueueEvents, Worker } from "bullmq";

const [port, mode, count, setting] = process.argv.slice(2);
const url = process.env.URL;
const [total, concurrency] = [Number(count), Number(setting)];
const connection = { host: "127.0.0.1", port: Number(port) };
const data = await json(process.stdin);
const queue = new Queue("bench", { connection });
const busy = new Error("busy");
const now = () => performance.timeOrigin + performance.now();

async function rateOf(work) {
  const began = now();
  await work();
  console.log((total / (now() - began)) * 1000);
}

// One bulk must fit in a string.
const BULK = Math.min(1000, Math.ceil(50e6 / JSON.stringify(data).length));

async function addBulk(opts) {
  for (let added = 0; added < total; added += BULK) {
    await queue.addBulk(Array.from({ length: Math.min(BULK, total - added) }, () => ({ name: "noop", data, opts })));
  }
}

// Ends when Redis has recorded every job as completed.
async function work(processor, concurrency, meanwhile) {
  const worker = new Worker("bench", processor, { connection, concurrency, autorun: false });
  await worker.waitUntilReady();
  let completed = 0;
  const finished = new Promise((resolve, reject) => {
    worker.on("completed", () => ++completed === total && resolve());
    worker.on("failed", (_, error) => error !== busy && reject(error));
  });
  await meanwhile(() => {
    void worker.run();
    return finished;
  });
  await worker.close();
  const left = Object.values(await queue.getJobCounts()).reduce((sum, jobs) => sum + jobs);
  if (left > 0) throw new Error(`${left} jobs were not completed`);
}

const agent = new http.Agent({ keepAlive: true });

function post(job) {
  return new Promise((resolve, reject) => {
    const headers = { "content-type": "application/json", "idempotency-key": job.id, "user-agent": "bullmq" };
    const request = http.request(url, { method: "POST", agent, headers }, (response) => {
      response.resume().on("end", () => (response.statusCode === 200 ? resolve() : reject(new Error("bad status"))));
    });
    request.on("error", reject).end(JSON.stringify(job.data));
  });
}

const modes = {
  add: () => rateOf(() => addBulk({ delay: 3_600_000 })),

  "add-singly": () => {
    let left = total;
    const producer = async () => {
      while (left-- > 0) await queue.add("noop", data, { delay: 3_600_000 });
    };
    return rateOf(() => Promise.all(Array.from({ length: concurrency }, producer)));
  },

  // Jobs that are ready, not delayed ones that have fallen due: that is BullMQ's best case.
  async drain() {
    await addBulk({ removeOnComplete: true });
    await work(url ? post : async () => {}, concurrency, rateOf);
  },

  async retry() {
    await addBulk({ removeOnComplete: true, attempts: 2 });
    const processor = async (job) => {
      if (job.attemptsMade === 0) throw busy;
    };
    await work(processor, concurrency, rateOf);
  },

  // The lateness of each occurrence that was due in the timed period, and ran within two seconds of its end.
  async recurring() {
    const [occurrences, runs] = [concurrency, []];
    const record = async (job) => void runs.push([job.opts.prevMillis, now()]);
    const worker = new Worker("bench", record, { connection, concurrency: 200 });
    const template = { name: "noop", data, opts: { removeOnComplete: true } };
    const schedule = (_, n) => queue.upsertJobScheduler(`c${n}`, { pattern: "*/2 * * * * *" }, template);
    await Promise.all(Array.from({ length: total }, schedule));
    const first = Math.ceil(now() / 2000) * 2000 + 2000;
    const end = first + 2000 * occurrences;
    await sleep(end + 2000 - now());
    await worker.close();
    const timed = runs.filter(([due]) => due >= first && due < end);
    console.log(timed.map(([due, ran]) => ran - due).join("\n"));
  },

  async wait() {
    const events = new QueueEvents("bench", { connection });
    await events.waitUntilReady();
    const worker = new Worker("bench", async () => {}, { connection });
    const pauseMs = concurrency;
    for (let done = 0; done < total; done++) {
      if (pauseMs > 0) await sleep(pauseMs);
      const began = now();
      await (await queue.add("noop", data)).waitUntilFinished(events);
      console.log(now() - began);
    }
    await Promise.all([worker.close(), events.close()]);
  },

  async lateness() {
    const [rate, late] = [concurrency, []];
    const record = async (job) => void late.push(now() - job.data.due);
    await work(record, 200, async (run) => {
      const [finished, began] = [run(), now()];
      for (let added = 0; added < total; await sleep(2)) {
        const jobs = [];
        for (; added < total && added <= ((now() - began) * rate) / 1000; added++) {
          const [timestamp, due] = [Date.now(), Math.ceil(began + 300 + (added * 1000) / rate)];
          const opts = { timestamp, delay: due - timestamp, removeOnComplete: true };
          jobs.push({ name: "noop", data: { ...data, due }, opts });
        }
        await queue.addBulk(jobs);
      }
      await finished;
    });
    console.log(late.join("\n"));
  },
};

await queue.waitUntilReady();
await modes[mode]();
await queue.close();
agent.destroy();
