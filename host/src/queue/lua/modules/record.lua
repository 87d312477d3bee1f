-- A stored task, as docs/storage.md lays it out. Its spec says what was asked, and its status what has happened.
--
-- A loaded task is a table: id, spec, status; and from the spec: first_due, key, executor, blob_bytes, and group and
-- expires if it has them.

local keys = require('keys')
local status = require('status')
local store = require('store')

local TASKS, BLOBS, REPLACEMENTS = keys.fixed('tasks'), keys.fixed('blobs'), keys.fixed('replacements')
local RESULTS, FAILURES = keys.fixed('results'), keys.fixed('failures')

local DUE_BYTES = 6

local record = { specs = TASKS, blobs = BLOBS, results = RESULTS, failures = FAILURES, replacements = REPLACEMENTS }

-- Whether it has a group, an expiry or a payload that is stored apart.
function record.has_options(spec)
  return (string.byte(spec, DUE_BYTES + 1) or 1) % 2 == 1
end

-- A header is a spec without the due time in front. Returns the key, executor, expires, blob size and group.
function record.read_header(bytes, from)
  local flags, key, executor, at = struct.unpack('>Bc16Bc0', bytes, from)
  if flags % 2 == 0 then
    return key, executor, nil, 0, nil
  end
  local expires, blob_bytes, group = struct.unpack('>I6I4I2c0', bytes, at)
  return key, executor, expires > 0 and expires or nil, blob_bytes, group ~= '' and group or nil
end

-- For a header that has no payload and ends with the key of its origin: the header of a task that is not that one.
function record.with_own_key(header)
  local key = record.read_header(header, 1)
  return string.sub(header, 1, -#key - 1) .. key
end

local function read_spec(spec)
  return (struct.unpack('>I6', spec)), record.read_header(spec, DUE_BYTES + 1)
end

-- A damaged spec must not stop its batch. It reads as a task without an executor, which the daemon then makes dead.
function record.decode(id, spec, fields)
  local is_sound, first_due, key, executor, expires, blob_bytes, group = pcall(read_spec, spec)
  if not is_sound then
    first_due, key, executor, blob_bytes = 0, string.rep('\0', 16), '', 0
  end
  return {
    id = id, spec = spec, status = fields,
    first_due = first_due, key = key, executor = executor, expires = expires, blob_bytes = blob_bytes, group = group,
  }
end

-- A member that could not be decoded, or a damaged task, has nothing to run.
function record.is_runnable(task)
  return task.executor ~= ''
end

-- The specs of the tasks that this call has created.
local created = {}

-- Returns the ids' specs and statuses as they are stored. It must not be used on a task that this call has both created
-- and changed, as it answers from memory if they are all new.
function record.read_all(ids)
  local specs = {}
  for i, id in ipairs(ids) do
    specs[i] = created[id]
    if not specs[i] then
      return store.values(TASKS, ids), store.values(status.key, ids)
    end
  end
  return specs, {}
end

-- The result has a hole for each unknown id.
function record.load_all(ids)
  local specs, statuses, tasks = store.values(TASKS, ids), store.values(status.key, ids), {}
  for i, id in ipairs(ids) do
    tasks[i] = specs[i] and record.decode(id, specs[i], status.decode(statuses[i])) or nil
  end
  return tasks
end

function record.load(id)
  return record.load_all({ id })[1]
end

-- The same for a script that will change them, and so needs their executors' keys.
function record.load_to_change(ids)
  local tasks = record.load_all(ids)
  for _, task in pairs(tasks) do
    keys.need(task.executor)
  end
  return tasks
end

function record.save(task)
  status.save({ task.id }, task.status)
end

-- When its next attempt is due, or its last one was.
function record.due(task)
  return task.status.due or task.first_due
end

-- Stores a new task. `payload` is the rest of its spec, or else its blob. Returns the spec, and what its header says.
function record.create(id, header, payload, due)
  local key, executor, expires, blob_bytes, group = record.read_header(header, 1)
  local spec = struct.pack('>I6', due) .. header .. (blob_bytes > 0 and '' or payload)
  store.write('HSET', TASKS, id, spec)
  created[id] = spec
  if blob_bytes > 0 then
    store.write('HSET', BLOBS, id, payload)
  end
  return spec, key, executor, expires, group
end

function record.set_first_due(task, due)
  task.first_due, task.spec = due, struct.pack('>I6', due) .. string.sub(task.spec, DUE_BYTES + 1)
  store.write('HSET', TASKS, task.id, task.spec)
end

-- Removes all that is stored under these ids. Most queues lack some of the hashes, and asking is cheaper than deleting.
function record.erase(ids)
  for _, key in ipairs({ TASKS, status.key, BLOBS, RESULTS, FAILURES }) do
    if store.call('EXISTS', key) == 1 then
      store.call('HDEL', key, unpack(ids))
    end
  end
end

return record
