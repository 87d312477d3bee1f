// The outcomes other than done, and the daemon's refusals.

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
