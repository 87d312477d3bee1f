// The executor: ondue calls the default export for each attempt.

import { state } from "ondue-sdk";

/** @param {import("ondue-sdk").Task<{ name?: string } | null>} task */
export default async function handle(task) {
  const name = task.param?.name ?? "world";
  console.log(`greeting ${name}`);
  state.increment("greetings");
  return { greeting: `Hello, ${name}!` };
}
