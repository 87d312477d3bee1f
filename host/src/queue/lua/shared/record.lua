-- A task's two records, as docs/storage.md lays them out: the spec says what was asked, the status what has
-- happened. A task that only waits for its first attempt has no status.

local SCHEDULED, RUNNING, DONE, DEAD, CANCELLED = 'scheduled', 'running', 'done', 'dead', 'cancelled'
local DUE_BYTES = 6
local KEPT_FAILURES = 10

-- A plain task has no group, expiry or separately stored payload.
local function is_plain(spec)
  return (string.byte(spec, DUE_BYTES + 1) or 1) % 2 == 0
end

-- Returns the key, the executor, how long after its due time it expires, the blob's size and the group.
local function read_head(bytes, from)
  local kind, task_key, executor, at = struct.unpack('>Bc16Bc0', bytes, from)
  if kind % 2 == 0 then
    return task_key, executor, 0, 0, ''
  end
  local expires, blob, group = struct.unpack('>I6I4I2c0', bytes, at)
  return task_key, executor, expires, blob, group
end

-- A head is a spec without its due time in front and its payload behind.
local function make_spec(due, head, payload)
  return struct.pack('>I6', due) .. head .. payload
end

local function read_spec(t, spec)
  t.first_due = struct.unpack('>I6', spec)
  t.key, t.executor, t.expires, t.blob, t.group = read_head(spec, DUE_BYTES + 1)
end

local function blank(id)
  return {
    id = id, spec = '', executor = '', key = '', first_due = 0, expires = 0, blob = 0, group = '',
    state = SCHEDULED, token = '', attempts = 0, lost = 0, conflicts = 0, due = 0, started = 0, finished = 0,
    digest = '', size = 0, lane = '', holds = false, ran = false, cancelling = false, replaced = false,
    annexed = false, error = '',
  }
end

local function read_status(t, status)
  t.state, t.token, t.attempts, t.lost, t.conflicts, t.due, t.started, t.finished, t.digest, t.size, t.lane,
    t.holds, t.ran, t.cancelling, t.replaced, t.annexed, t.error = unpack(cmsgpack.unpack(status))
  return t
end

local function pack_status(t)
  return cmsgpack.pack({
    t.state, t.token, t.attempts, t.lost, t.conflicts, t.due, t.started, t.finished, t.digest, t.size, t.lane,
    t.holds, t.ran, t.cancelling, t.replaced, t.annexed, t.error,
  })
end

-- A damaged record must not stop its batch: it reads as far as it can, and the daemon makes the task dead.
local function decode(id, spec, status)
  if not spec then
    return nil
  end
  local t = blank(id)
  t.spec = spec
  pcall(read_spec, t, spec)
  if status and not (pcall(read_status, t, status) and t.error) then
    read_status(t, pack_status(blank(id)))
  end
  return t
end

local function load(id)
  return decode(id, call('HGET', key.tasks, id), call('HGET', key.status, id))
end

-- The result has a hole for each unknown id.
local function load_all(ids)
  local specs, statuses, tasks = values(key.tasks, ids), values(key.status, ids), {}
  for i, id in ipairs(ids) do
    tasks[i] = decode(id, specs[i], statuses[i])
  end
  return tasks
end

-- The same for a script that will change them, and so needs their executors' keys.
local function load_to_change(ids)
  local tasks = load_all(ids)
  for _, t in pairs(tasks) do
    needs(t.executor)
  end
  return tasks
end

local function save(t)
  write('HSET', key.status, t.id, pack_status(t))
end

local function due_of(t)
  return t.due > 0 and t.due or t.first_due
end

-- What a finished task is charged against the history's size: its bytes, and about 256 for Redis's own entries.
-- Rounding lets the tasks of one claim share a status.
local function footprint(bytes)
  return bytes - bytes % 64 + 320
end

local function record_failure(t, error, logs)
  local stored = t.annexed and call('HGET', key.failures, t.id)
  local failures = stored and cmsgpack.unpack(stored) or {}
  failures[#failures + 1] = { now, t.attempts, t.digest, error, logs or {} }
  if #failures > KEPT_FAILURES then
    table.remove(failures, 1)
  end
  write('HSET', key.failures, t.id, cmsgpack.pack(failures))
  t.annexed, t.error = true, error
end

-- `annexed` marks a task that may have entries beside its two records.
local function erase_annexes(id)
  write('HDEL', key.blobs, id)
  write('HDEL', key.results, id)
  write('HDEL', key.failures, id)
end
