-- Reads a value of an executor's state for a running attempt.
-- request: executor, key
-- reply:   {value, hash}, where the hash is '' if there is no value

local value = read_state(state_field(request.executor, request.key))
return reply({ value or '', value and redis.sha1hex(value) or '' })
