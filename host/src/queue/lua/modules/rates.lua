-- Rates, as evenly spaced slots. `rates` has the time of the next free slot of each executor or group.
--
-- A rate is {gap_ms, catch_up_ms, window_ms, extra_ms}. A claim that comes late may still use the slots of the last
-- `catch_up_ms`. A guest must start within `window_ms` of its slot, or it is handed back; the gap is wide enough to pay
-- for that. A daemon that has missed the window asks for `extra_ms` more, and the next slot is put off by as much.

local keys = require('keys')
local now = require('clock').now
local store = require('store')

local RATES = keys.fixed('rates')

-- No daemon asks for more than this as `extra_ms`, and no rate catches up for this long.
local SECOND = 1000

local rates = {}

local function set_next_slot(name, time)
  store.write('ZADD', RATES, string.format('%.4f', time), name)
end

-- Returns how many tasks may be claimed now, and the next slot.
function rates.allowance(name, rate)
  local slot = tonumber(store.call('ZSCORE', RATES, name)) or 0
  -- Only an earlier, slower rate can have left a slot this far off.
  if slot > now + rate.gap_ms + SECOND + 1 then
    slot = now + rate.gap_ms
    set_next_slot(name, slot)
  end
  local first = math.max(slot, now - rate.catch_up_ms)
  return first > now and 0 or math.floor((now - first) / rate.gap_ms) + 1, slot
end

-- Uses `count` slots from `slot` on. Returns the next slot, and the time before which the guests must start.
function rates.spend(name, rate, slot, count)
  -- After a quiet spell, the latest slots that will do leave the guests most time.
  local first = slot >= now - rate.catch_up_ms and slot or now - (count - 1) * rate.gap_ms
  local next_slot = first + count * rate.gap_ms + rate.extra_ms
  set_next_slot(name, next_slot)
  return next_slot, math.floor(first + rate.window_ms + rate.extra_ms)
end

-- Drops up to `most` slots that no longer limit anything, and returns how many.
function rates.sweep(most)
  local count = math.min(store.call('ZCOUNT', RATES, '-inf', store.decimal(now - SECOND)), most)
  if count > 0 then
    store.call('ZREMRANGEBYRANK', RATES, '0', store.decimal(count - 1))
  end
  return count
end

return rates
