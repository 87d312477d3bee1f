-- A task's latest failed attempts, within a budget for the whole queue.
--
-- The record is {details, attempts}. A detail is {error, logs, digest, count}, and is stored once however often it
-- recurs. An attempt is {at, number, detail}, where `detail` is an index.

local call = require('call')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local record = require('record')
local store = require('store')

local FAILURES, BYTES_BY_EXECUTOR = record.failures, keys.fixed('failure-bytes')

local KEPT_ATTEMPTS = 10
-- One executor gets half of this, which is as much as the history has by default.
local LARGEST_BUDGET = 128 * 1024 * 1024
-- Redis's own cost for a hash entry, roughly.
local ENTRY_BYTES = 64
-- A status keeps this much of the last error, outside the budget, so that every task can say why it failed.
local BRIEF_BYTES = 200

local failures = {}

-- By executor: {stored, change}.
local usage = {}

local function usage_of(executor)
  usage[executor] = usage[executor]
    or { stored = tonumber(store.call('HGET', BYTES_BY_EXECUTOR, executor)) or 0, change = 0 }
  return usage[executor]
end

local function charge(executor, bytes)
  if bytes ~= 0 then
    usage_of(executor).change = usage_of(executor).change + bytes
    meta.add('failure_bytes', bytes)
  end
end

store.before_flush(function()
  for executor, used in pairs(usage) do
    store.add(BYTES_BY_EXECUTOR, executor, used.change)
  end
end)

-- An executor may use half of what the others leave, so that one which fails a lot leaves room for the next.
local function has_room(executor, bytes)
  local own = usage_of(executor).stored + usage_of(executor).change
  local others = (meta.get('failure_bytes') or 0) - own
  return not call.is_full and own + bytes <= ((meta.get('failure_budget') or LARGEST_BUDGET) - others) / 2
end

function failures.set_budget(max_memory)
  meta.set('failure_budget', max_memory > 0 and math.min(math.floor(max_memory / 4), LARGEST_BUDGET) or nil)
end

-- Returns whether the detail is new.
local function append(log, at, number, detail)
  local text, index = table.concat(detail.logs, '\n'), #log.details + 1
  for i, known in ipairs(log.details) do
    if known.error == detail.error and known.digest == detail.digest and table.concat(known.logs, '\n') == text then
      index = i
    end
  end
  local known = log.details[index]
  log.details[index] = known or detail
  log.details[index].count = known and known.count + 1 or 1
  log.attempts[#log.attempts + 1] = { at = at, number = number, detail = index }
  return not known
end

local function drop_oldest(log)
  local index = table.remove(log.attempts, 1).detail
  for _, attempt in ipairs(log.attempts) do
    if attempt.detail == index then
      return
    end
  end
  table.remove(log.details, index)
  for _, attempt in ipairs(log.attempts) do
    attempt.detail = attempt.detail - (attempt.detail > index and 1 or 0)
  end
end

-- Returns the new record's bytes, and whether it has a new detail.
local function with_failure(stored, number, detail)
  local log = stored.details and stored or { details = {}, attempts = {} }
  -- Format 1 stored an array of {time, attempt, digest, error, logs}.
  for _, old in ipairs(stored) do
    append(log, old[1], old[2], { digest = old[3], error = old[4], logs = old[5] })
  end
  local is_new = append(log, now, number, detail)
  if #log.attempts > KEPT_ATTEMPTS then
    drop_oldest(log)
  end
  return cmsgpack.pack(log), is_new
end

-- The start of the text, cut between two UTF-8 characters.
local function brief(text)
  local length = math.min(#text, BRIEF_BYTES)
  while length > 0 and math.floor((string.byte(text, length + 1) or 0) / 64) == 2 do
    length = length - 1
  end
  return string.sub(text, 1, length)
end

-- Notes that the attempt which has just ended failed. The caller saves the status.
function failures.record(executor, id, fields, error, logs)
  local detail = { error = error, logs = logs or {}, digest = fields.digest or '' }
  local stored = store.unpack(store.call('HGET', FAILURES, id)) or {}
  local is_sound, bytes, is_new = pcall(with_failure, stored, fields.attempts, detail)
  if not is_sound then
    bytes, is_new = with_failure({}, fields.attempts, detail)
  end

  local growth = #bytes + ENTRY_BYTES - fields.failure_bytes
  local is_kept = not is_new or growth <= 0 or has_room(executor, growth)
  if is_kept then
    store.write('HSET', FAILURES, id, bytes)
    charge(executor, growth)
    fields.failure_bytes = fields.failure_bytes + growth
  else
    fields.failures_dropped = fields.failures_dropped + 1
  end
  local is_cut = #error > BRIEF_BYTES
  fields.error = brief(error) .. (is_cut and not is_kept and '…' or '')
  fields.error_in_failures = is_cut and is_kept
end

-- Gives back the `failure_bytes` of tasks that are being erased.
function failures.refund(executor, bytes)
  charge(executor, -bytes)
end

return failures
