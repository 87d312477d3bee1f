-- Stores a recurring task, or removes it. Storing the same definition again keeps its next time.
-- request: name; definition and next, left out to remove
-- reply:   whether the name was in use

local old = call('HGET', key.crons, request.name)
if not request.definition then
  write('HDEL', key.crons, request.name)
  write('ZREM', key['cron-times'], request.name)
elseif old ~= ARGV[request.definition] then
  write('HSET', key.crons, request.name, ARGV[request.definition])
  write('ZADD', key['cron-times'], decimal(request.next), request.name)
end
return reply(old and true)
