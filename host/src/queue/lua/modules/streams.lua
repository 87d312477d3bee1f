-- Publishing an attempt's messages, all or none. Other programs use these keys too, so an XADD can fail for reasons
-- that no other write of ondue's has: the key has another type, its ids have run out, or the user lacks the command.

local keys = require('keys')

local streams = {}

local function refusal(stream, error)
  local kind = redis.call('TYPE', stream).ok
  if kind ~= 'stream' and kind ~= 'none' then
    return 'the key ' .. stream .. ' holds a ' .. kind .. ', not a stream'
  elseif string.find(error, 'permission', 1, true) or string.find(error, "can't", 1, true) then
    return "the daemon's Redis user may not XADD to " .. stream
  end
  return 'cannot publish to ' .. stream .. ': ' .. error
end

local tried = {}

-- Finds out whether a stream takes messages, and adds none. Redis makes its other checks before it refuses the id 0-1
-- as too small. Only a stream that never had a message accepts that id, and MINID then removes the message again.
local function try(stream)
  if not tried[stream] then
    local reply = redis.pcall('XADD', stream, 'NOMKSTREAM', 'MINID', '0-2', '0-1', 'a', 'b')
    if type(reply) == 'table' and not string.find(reply.err, 'smaller', 1, true) then
      return refusal(stream, reply.err)
    end
    tried[stream] = true
  end
end

-- messages: {stream, fields (indexes in ARGV), max_len}
-- Returns the reason if one of them, from the `first` on, would be refused.
function streams.check(messages, first)
  for i = first, #messages do
    local reason = try(keys.named('stream:' .. messages[i].stream))
    if reason then
      return reason
    end
  end
end

-- Returns the reason if it published nothing.
function streams.publish(messages)
  -- The first message is its own trial.
  local reason = streams.check(messages, 2)
  if reason then
    return reason
  end
  local published = {}
  for i, message in ipairs(messages) do
    local stream = keys.named('stream:' .. message.stream)
    local arguments = message.max_len and { 'MAXLEN', '~', message.max_len, '*' } or { '*' }
    for _, index in ipairs(message.fields) do
      arguments[#arguments + 1] = ARGV[index]
    end
    local id = redis.pcall('XADD', stream, unpack(arguments))
    if type(id) == 'table' then
      -- A stream's ids ran out since its trial. No consumer can have seen the earlier messages yet.
      for _, earlier in ipairs(published) do
        redis.pcall('XDEL', unpack(earlier))
      end
      tried[stream] = nil
      return refusal(stream, id.err)
    end
    published[i] = { stream, id }
  end
end

return streams
