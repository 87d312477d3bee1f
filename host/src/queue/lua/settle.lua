-- Records how attempts ended. Only the holder of a claim's token may, and only until its lease is reaped.
-- request: claims, each with executor, token, claimed (how many tasks it took), cannot_wait (its writes do not
--          wait for reserved keys) and
--          ids, groups, results   its tasks; by index, the group ('' for none) and the result's index in ARGV (0 for
--                                 none); either column is empty if no task has one
--          endings                as attempts.lua has them, each for the next `count` tasks, which also share `bytes`
--                                 and `made_id` (ondue made their ids). An ending with `effects` is for one task.
-- answer:  {the endings that were not recorded, each {token, id, kind, detail}; whether the history needs trimming}
--          The kind is 'lost' if the token no longer holds the task, or else as `state.check` has it.

local attempts = require('attempts')
local call = require('call')
local claims = require('claims')
local effects = require('effects')
local envelope = require('input').envelope
local history = require('history')
local keys = require('keys')
local lines = require('lines')
local status = require('status')
local store = require('store')

local rejections = {}

local function reject(claim, batch, kind, detail)
  for _, id in ipairs(batch.ids) do
    rejections[#rejections + 1] = { claim.token, id, kind, detail }
  end
end

local function settle(claim, batch, ending)
  local fields, id = batch.status, batch.ids[1]
  if fields.token ~= claim.token then
    return reject(claim, batch, 'lost', '')
  end
  local wanted, was_replaced = (ending.committed or not fields.cancelling) and ending.effects, fields.replaced
  if wanted then
    local phase = ending.committed and 'committed' or claim.cannot_wait and 'hurried' or nil
    local kind, detail = effects.begin(claim.executor, id, fields, wanted, phase)
    if kind then
      return reject(claim, batch, kind, detail)
    end
  end
  -- Only a task that reaches the history needs this, and a task that waits should have no status if it can.
  fields.made_id = ending.kind == 'done' and ending.made_id
  attempts.end_with(batch, ending)
  if wanted then
    effects.commit(claim.executor, id, wanted, was_replaced)
  end
end

-- Sorts an ending's tasks into batches by their status. Those of one claim mostly have the same. The status of
-- a task that is `touched` may have changed since it was read.
local function batches_of(claim, ending, statuses, first, touched)
  local batches, by_status = {}, {}
  local ids, groups, results = claim.ids, claim.groups, claim.results
  for i = first, first + ending.count - 1 do
    local id, stored = ids[i], statuses[i]
    if touched[id] then
      stored = store.call('HGET', status.key, id)
    end
    local batch = by_status[stored]
    if not batch then
      batch = {
        executor = claim.executor, ids = {}, status = status.decode(stored), bytes = ending.bytes,
        groups = {}, results = {},
      }
      by_status[stored], batches[#batches + 1] = batch, batch
    end
    local n = #batch.ids + 1
    batch.ids[n] = id
    if groups[i] and groups[i] ~= '' then
      batch.groups[n] = groups[i]
    end
    if results[i] and results[i] > 0 then
      batch.results[n] = ARGV[results[i]]
    end
  end
  return batches
end

return call.run(function(request)
  attempts.need_keys_to_end(request.claims)
  if keys.missing() then
    return
  end
  local executors = {}
  for i, claim in ipairs(request.claims) do
    executors[i] = claim.executor
  end
  if request.has_effects then
    effects.check_keys_of_call(executors)
  end
  history.prefetch(executors)

  local touched = request.has_effects and effects.touched or {}
  for _, claim in ipairs(request.claims) do
    local statuses, first, rejected_before = store.values(status.key, claim.ids), 1, #rejections
    if claim.groups[1] then
      lines.prefetch(claim.executor, claim.groups)
    end
    for _, ending in ipairs(claim.endings) do
      for _, batch in ipairs(batches_of(claim, ending, statuses, first, touched)) do
        settle(claim, batch, ending)
      end
      first = first + ending.count
    end
    claims.note_settled(claim.token, #claim.ids - (#rejections - rejected_before), claim.claimed)
  end
  -- Less than one step of trim.lua can wait until the daemon next trims anyway.
  local tasks, bytes = history.excess()
  return { rejections, tasks >= 2 * envelope.batch_tasks or bytes >= envelope.batch_bytes }
end)
