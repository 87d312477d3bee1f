// An executor in C, straight from the WIT: it logs, counts its runs and returns its param.

#include <stdio.h>
#include <string.h>

#include "executor.h"

typedef exports_ondue_executor_handler_outcome_t outcome_t;

enum { HOUR_MS = 60 * 60 * 1000 };

// The host only reads an import's arguments, so a literal will do.
static executor_string_t borrowed(const char *text) {
  executor_string_t string;
  executor_string_set(&string, text);
  return string;
}

// The bindings free the strings of an outcome, so those must be on the heap.
static executor_string_t owned(const char *text) {
  executor_string_t string;
  executor_string_dup(&string, text);
  return string;
}

// The WIT's strings have a length and no terminator.
static bool equals(const executor_string_t *string, const char *text) {
  return string->len == strlen(text) && memcmp(string->ptr, text, string->len) == 0;
}

static bool is_quiet(void) {
  executor_string_t name = borrowed("quiet");
  executor_string_t value;
  if (!ondue_executor_config_get(&name, &value)) {
    return false;
  }
  executor_string_free(&value);
  return true;
}

static void greet(void) {
  executor_string_t id;
  ondue_executor_task_id(&id);
  // An id has at most 512 bytes.
  char line[600];
  snprintf(line, sizeof line, "hello from c: %.*s", (int)id.len, (const char *)id.ptr);
  executor_string_free(&id);
  executor_string_t message = borrowed(line);
  ondue_executor_log_write(ONDUE_EXECUTOR_LOG_LEVEL_INFO, &message);
}

static outcome_t retry(executor_string_t reason) {
  return (outcome_t){.tag = EXPORTS_ONDUE_EXECUTOR_HANDLER_OUTCOME_RETRY, .val.retry.reason = reason};
}

static outcome_t attempt(const executor_string_t *param) {
  outcome_t done = {.tag = EXPORTS_ONDUE_EXECUTOR_HANDLER_OUTCOME_DONE, .val.done.is_some = false};
  if (is_quiet()) {
    return done;
  }
  greet();
  executor_string_t key = borrowed("runs");
  executor_string_t refusal;
  if (!ondue_executor_state_increment(&key, 1, &refusal)) {
    return retry(refusal);
  }
  if (equals(param, "\"retry\"") && ondue_executor_task_attempt() == 1) {
    return retry(owned("asked to retry"));
  }
  if (equals(param, "\"snooze\"")) {
    return (outcome_t){.tag = EXPORTS_ONDUE_EXECUTOR_HANDLER_OUTCOME_SNOOZE, .val.snooze = HOUR_MS};
  }
  if (equals(param, "\"fail\"")) {
    return (outcome_t){.tag = EXPORTS_ONDUE_EXECUTOR_HANDLER_OUTCOME_FAIL, .val.fail = owned("asked to fail")};
  }
  done.val.done.is_some = true;
  executor_string_dup_n(&done.val.done.val, (const char *)param->ptr, param->len);
  return done;
}

void exports_ondue_executor_handler_run(executor_string_t *param, outcome_t *ret) {
  *ret = attempt(param);
  // The guest owns an export's arguments, and a reused instance would run out of memory without this.
  executor_string_free(param);
}
