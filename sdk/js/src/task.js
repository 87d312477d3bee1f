// The task that a handler is given. It asks the host only for the facts that are read.

import { current } from "./host.js";
import { json } from "./json.js";

export class Task {
  /** @param {string} rawParam */
  constructor(rawParam) {
    this.param = json.parse(rawParam);
    this.rawParam = rawParam;
  }

  get id() {
    return current().task.id();
  }

  get queue() {
    return current().task.queue();
  }

  get executor() {
    return current().task.executor();
  }

  get group() {
    return current().task.group();
  }

  get attempt() {
    return current().task.attempt();
  }

  get maxAttempts() {
    return current().task.maxAttempts();
  }

  get firstDue() {
    return new Date(Number(current().task.firstDueMs()));
  }

  get deadline() {
    return new Date(Number(current().task.deadlineMs()));
  }

  get idempotencyKey() {
    return current().task.idempotencyKey();
  }

  get message() {
    return current().task.message();
  }
}
