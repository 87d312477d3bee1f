-- Marks tasks as committing, just before their SQL commits. From then on a task cannot be cancelled, nobody else can
-- change the state that it has read, and only an ending that says what became of the commit clears the mark.
-- request: ids, and the token of each; with_effects, by index as text {executor, effects}
-- answer:  {index, kind, detail} for each task that is not marked. The kind is 'lost' if the token no longer holds the
--          task or the task is being cancelled, and otherwise as `state.check` has it.

local call = require('call')
local effects = require('effects')
local status = require('status')
local store = require('store')

local function mark(ids, fields)
  -- Its guest has run, so it can no longer expire.
  fields.committing, fields.admitted = true, true
  status.save(ids, fields)
end

return call.run(function(request)
  local executors = {}
  for _, task in pairs(request.with_effects) do
    executors[#executors + 1] = task.executor
  end
  if executors[1] then
    effects.check_keys_of_call(executors)
  end

  -- The tasks without effects, by their status. Those of one claim mostly have the same.
  local rejections, decoded, alike = {}, {}, {}
  for i, stored in ipairs(store.values(status.key, request.ids)) do
    local id, task = request.ids[i], executors[1] and request.with_effects[tostring(i)]
    local fields = not task and decoded[stored] or status.decode(stored)
    if fields.token ~= request.tokens[i] or fields.cancelling then
      rejections[#rejections + 1] = { i, 'lost', '' }
    elseif not task then
      decoded[stored], alike[stored] = fields, alike[stored] or {}
      table.insert(alike[stored], id)
    -- If it is marked already, this call is a resend.
    elseif not fields.committing then
      local kind, detail = effects.prepare(task.executor, id, fields, task.effects)
      if kind then
        rejections[#rejections + 1] = { i, kind, detail }
      else
        mark({ id }, fields)
      end
    end
  end
  for stored, ids in pairs(alike) do
    mark(ids, decoded[stored])
  end
  return rejections
end)
