-- Makes a call take effect once, although it may be sent again after its connection fails.
--
-- If the first copy ran, the second finds its receipt and gives the same answer. If the first copy is still on its way,
-- the second has named its connection as closed, and it is refused when it arrives. Neither record has a TTL, since a
-- Redis that is full would evict it.

local envelope = require('input').envelope
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local RECEIPTS, RECEIPT_TIMES = keys.fixed('receipts'), keys.fixed('receipt-times')
local CLOSED = keys.fixed('closed-connections')

-- TCP gives up on unacknowledged bytes after about 15 minutes.
local CLOSED_FOR_MS = 3600000

local resends = {}

function resends.is_from_closed_connection()
  return store.call('ZSCORE', CLOSED, envelope.connection) ~= false
end

function resends.close_earlier_connections()
  for _, connection in ipairs(envelope.closed or {}) do
    store.call('ZADD', CLOSED, store.decimal(now + CLOSED_FOR_MS), connection)
  end
end

-- A caller that has one call out at a time uses one `slot` for all its receipts, so a receipt starts with its `id`.
function resends.first_reply()
  local receipt = envelope.receipt
  local stored = receipt and store.call('HGET', RECEIPTS, receipt.slot)
  return stored and string.sub(stored, 1, #receipt.id) == receipt.id and string.sub(stored, #receipt.id + 1)
end

local function drop_receipts(most)
  local slots = store.up_to(RECEIPT_TIMES, now, most)
  if slots[1] then
    store.call('HDEL', RECEIPTS, unpack(slots))
    store.call('ZREM', RECEIPT_TIMES, unpack(slots))
  end
  return #slots
end

function resends.keep_reply(reply)
  local receipt = envelope.receipt
  if receipt then
    -- More than it adds, so that receipts do not pile up while no daemon sweeps.
    drop_receipts(2)
    store.call('HSET', RECEIPTS, receipt.slot, receipt.id .. reply)
    store.call('ZADD', RECEIPT_TIMES, store.decimal(now + receipt.life_ms), receipt.slot)
  end
end

-- Returns whether there may be more to drop.
function resends.sweep()
  for _, connection in ipairs(store.up_to(CLOSED, now, envelope.batch_tasks)) do
    store.write('ZREM', CLOSED, connection)
  end
  return drop_receipts(envelope.batch_tasks) == envelope.batch_tasks
end

return resends
