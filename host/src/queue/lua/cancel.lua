-- Cancels scheduled and running tasks.

local by_id = require('by_id')
local changes = require('changes')

return by_id.run({ change = changes.cancel })
