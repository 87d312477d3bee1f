-- Adds a recurring task's due occurrences and sets its next time, if no daemon has done so and it is unchanged.
-- request: name, definition, from (the next time that was read), next (left out if it never recurs), payload;
--          occurrences, each {id, head, at}
-- reply:   whether this call did it

local times = key['cron-times']
if request.from > now
  or tonumber(call('ZSCORE', times, request.name)) ~= request.from
  or call('HGET', key.crons, request.name) ~= ARGV[request.definition]
then
  return reply(false)
end

for _, occurrence in ipairs(request.occurrences) do
  if call('HEXISTS', key.tasks, occurrence.id) == 0 then
    put(occurrence.id, ARGV[occurrence.head], ARGV[request.payload], occurrence.at)
  end
end
if request.next then
  write('ZADD', times, decimal(request.next), request.name)
else
  write('ZREM', times, request.name)
end
return reply(true)
