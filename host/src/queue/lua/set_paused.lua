-- Holds or releases an executor on every daemon.
-- request: name, paused
-- reply:   whether that changed anything

return reply(call(request.paused and 'SADD' or 'SREM', key.paused, request.name) == 1)
