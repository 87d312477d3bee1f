-- How many tasks each executor has in each state.

local keys = require('keys')
local store = require('store')

local COUNTS = keys.fixed('counts')

local counts = {}

-- By state, then by executor.
local changes = { scheduled = {}, running = {}, done = {}, dead = {}, cancelled = {} }

function counts.add(executor, state, by)
  local of_state = changes[state]
  of_state[executor] = (of_state[executor] or 0) + by
end

function counts.get(executor, state)
  return (tonumber(store.call('HGET', COUNTS, state .. ':' .. executor)) or 0) + (changes[state][executor] or 0)
end

store.before_flush(function()
  for state, of_state in pairs(changes) do
    for executor, by in pairs(of_state) do
      store.add(COUNTS, state .. ':' .. executor, by)
    end
  end
end)

return counts
