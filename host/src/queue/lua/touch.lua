-- Writes to a scratch key and leaves nothing. Redis confirms only a connection's own writes, and a call that is sent
-- again may have made its change on an earlier one. The first DEL lets the script through at `maxmemory`.

redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'touched', 1)
redis.call('DEL', KEYS[1])
