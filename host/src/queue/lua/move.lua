-- Gives scheduled tasks another due time.
-- request: at or delay

local by_id = require('by_id')
local changes = require('changes')

return by_id.run({ change = changes.move })
