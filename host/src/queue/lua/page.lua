-- Reads on in a sorted set from where the last page ended, whether or not that member is still there.
-- request: index (the key's name), most, reverse, score and member (where the last page ended)
-- reply:   {member, score, member, score, ...}

local index = key[request.index]

-- Lua's own `<` follows the server's locale; Redis orders by bytes.
local function sorts_before(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then
      return x < y
    end
  end
  return #a < #b
end

-- How many members sort before the cursor, and whether it is itself a member.
local function locate(score, member)
  if tonumber(call('ZSCORE', index, member)) == tonumber(score) then
    return call('ZRANK', index, member), true
  end
  local low, high = call('ZCOUNT', index, '-inf', '(' .. score), call('ZCOUNT', index, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if sorts_before(call('ZRANGE', index, decimal(middle), decimal(middle))[1], member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low, false
end

local from = 0
if request.score then
  local before, present = locate(request.score, ARGV[request.member])
  from = request.reverse and call('ZCARD', index) - before or before + (present and 1 or 0)
end

-- A producer's member may be large, so the steps start small.
local found, bytes, step = {}, 0, 4
while #found / 2 < request.most and bytes < envelope.batch_bytes do
  local page = call(request.reverse and 'ZREVRANGE' or 'ZRANGE', index, decimal(from), decimal(from + step - 1),
    'WITHSCORES')
  for _, item in ipairs(page) do
    found[#found + 1], bytes = item, bytes + #item
  end
  if #page / 2 < step then
    break
  end
  from, step = from + step, math.min(#found / 2, 32)
end
return reply(found)
