// The SDK's exports, which types/index.d.ts documents.

export { config, followUps, state, streams } from "./capabilities.js";
export { Fail, Refused, Retry, Snooze, SqlError } from "./errors.js";
export { json } from "./json.js";
export { sql } from "./sql/tag.js";
