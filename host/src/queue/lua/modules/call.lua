-- The frame of every script: the checks before its body, and the writes and the reply after it.
--
-- The reply is MessagePack: the body's answer, then the events. A script that needs more keys replies with a plain
-- list of executors.

local input = require('input')
local keys = require('keys')
local meta = require('meta')
local resends = require('resends')
local store = require('store')

local NOTHING = keys.fixed('nothing')

local envelope = input.envelope

local call = {
  -- Whether Redis is at its `maxmemory`.
  is_full = false,
  -- For the daemon that called: the tasks that finished, and the executors that got a task with its due time.
  events = { finished = {}, due = {} },
}

-- At `maxmemory`, Redis judges a whole script by its first write. An HSETNX refuses it, and a DEL lets it through.
local function make_first_write(may_be_refused)
  local refusal = (may_be_refused and redis.call or redis.pcall)('HSETNX', meta.key, 'format', envelope.format)
  if type(refusal) == 'table' then
    call.is_full = true
    redis.call('DEL', NOTHING)
    redis.call('HSETNX', meta.key, 'format', envelope.format)
  end
end

-- `body` takes the request and returns the answer.
function call.run(body)
  local format = meta.get('format') or envelope.format
  if format > envelope.format then
    return redis.error_reply('NEWERFORMAT ' .. format)
  elseif (format < envelope.format or meta.get('migrating')) and not envelope.any_format then
    return redis.error_reply('MIGRATE ' .. format)
  end

  if envelope.access ~= 'read' then
    if resends.is_from_closed_connection() then
      return redis.error_reply('CLOSED the caller has given up this connection')
    end
    local first_reply = resends.first_reply()
    make_first_write(envelope.access == 'grow' and not first_reply)
    resends.close_earlier_connections()
    if first_reply then
      return first_reply
    end
  end

  local answer = body(input.request)
  if keys.missing() then
    return keys.missing()
  end
  store.flush()
  local reply = cmsgpack.pack({ answer or false, call.events })
  resends.keep_reply(reply)
  return reply
end

return call
