-- Reads on in sorted sets from where their last pages ended, whether or not those members are still there.
-- request: reverse; pages, each {most}, with `index` (the key's name) unless it is of the producers' set, and with the
--          `score` and `member` at which the last page ended; containing, to give only the members that have one of
--          these texts, and the last one read
-- answer:  for each page {{member, score, member, score, ...}, whether the set has ended}

local call = require('call')
local envelope = require('input').envelope
local keys = require('keys')
local store = require('store')

local decimal = store.decimal

-- A producer's member may have megabytes, so a page is read in steps that start small.
local FIRST_STEP, LARGEST_STEP = 4, 32

-- Lua's own `<` follows the server's locale, and Redis orders by bytes.
local function sorts_before(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then
      return x < y
    end
  end
  return #a < #b
end

-- How many members sort before this one, and whether it is itself in the set.
local function locate(key, score, member)
  if tonumber(store.call('ZSCORE', key, member)) == tonumber(score) then
    return store.call('ZRANK', key, member), true
  end
  local low, high = store.call('ZCOUNT', key, '-inf', '(' .. score), store.call('ZCOUNT', key, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if sorts_before(store.call('ZRANGE', key, decimal(middle), decimal(middle))[1], member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low, false
end

local function has_any(member, texts)
  for i = 1, #texts do
    if string.find(member, texts[i], 1, true) then
      return true
    end
  end
end

local function read(page, reverse, containing)
  local key, from = page.index and keys.named(page.index) or keys.incoming, 0
  if page.score then
    local before, is_present = locate(key, page.score, ARGV[page.member])
    from = reverse and store.call('ZCARD', key) - before or before + (is_present and 1 or 0)
  end

  local found, count, bytes, step = {}, 0, 0, FIRST_STEP
  while true do
    local range = reverse and 'ZREVRANGE' or 'ZRANGE'
    local items = store.call(range, key, decimal(from + count), decimal(from + count + step - 1), 'WITHSCORES')
    for i = 1, #items, 2 do
      bytes = bytes + #items[i]
    end
    count = count + #items / 2
    local has_ended = #items / 2 < step
    local is_last_step = has_ended or count >= page.most or bytes >= envelope.batch_bytes
    for i = 1, #items, 2 do
      if not containing or has_any(items[i], containing) or (is_last_step and i == #items - 1) then
        found[#found + 1], found[#found + 2] = items[i], items[i + 1]
      end
    end
    if is_last_step then
      return { found, has_ended }
    end
    step = math.min(count, LARGEST_STEP)
  end
end

return call.run(function(request)
  local answers = {}
  for i, page in ipairs(request.pages) do
    answers[i] = read(page, request.reverse, request.containing)
  end
  return answers
end)
