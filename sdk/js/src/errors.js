// The outcomes other than done, and the refusals of the daemon and of a database.

import { millis } from "./values.js";

export class Retry extends Error {
  /**
   * @param {string} reason
   * @param {{ afterMs?: number | undefined, cause?: unknown }} [options]
   */
  constructor(reason, options = {}) {
    super(reason, options);
    this.name = "Retry";
    this.afterMs = options.afterMs === undefined ? undefined : Number(millis(options.afterMs));
  }
}

export class Snooze extends Error {
  /** @param {number} waitMs */
  constructor(waitMs) {
    super(`for ${waitMs} ms`);
    this.name = "Snooze";
    this.waitMs = Number(millis(waitMs));
  }
}

export class Fail extends Error {
  name = "Fail";
}

export class Refused extends Error {
  name = "Refused";
}

export class SqlError extends Error {
  /**
   * @param {string} message
   * @param {ConstructorParameters<typeof import("../types/sql.js").SqlError>[1]} details
   */
  constructor(message, details) {
    super(`${message} (SQLSTATE ${details.sqlstate})`, details);
    this.name = "SqlError";
    this.sqlstate = details.sqlstate;
    this.number = details.number;
    this.constraint = details.constraint;
  }
}
