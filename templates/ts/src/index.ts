// The executor: ondue calls the default export for each attempt.

import { state, type Task } from "ondue-sdk";

export default async function handle(task: Task<{ name?: string } | null>): Promise<{ greeting: string }> {
  const name = task.param?.name ?? "world";
  console.log(`greeting ${name}`);
  state.increment("greetings");
  return { greeting: `Hello, ${name}!` };
}
