-- Publishes a daemon's report, or withdraws it, and forgets daemons that have gone quiet.
-- request: daemon, live_ms (0 to withdraw), report (left out while unchanged)
-- reply:   whether Redis has the report

local until_time = request.live_ms > 0 and now + request.live_ms or 0
call('ZADD', key.daemons, decimal(until_time), request.daemon)
if request.report then
  call('HSET', key.reports, request.daemon, ARGV[request.report])
end
for _, daemon in ipairs(call('ZRANGEBYSCORE', key.daemons, '-inf', decimal(now), 'LIMIT', '0', '16')) do
  write('ZREM', key.daemons, daemon)
  write('HDEL', key.reports, daemon)
end
return reply(call('HEXISTS', key.reports, request.daemon) == 1)
