-- Reads all of a queue's counts at one instant. A transaction would do, but Redis refuses one at maxmemory.
-- request: implausible_from, the lowest score that can only be micro- or nanoseconds
-- reply:   {now, {state:executor, count, ...}, paused executors, incoming members, those with such a score}

return reply({
  now,
  call('HGETALL', key.counts),
  call('SMEMBERS', key.paused),
  call('ZCARD', key.incoming),
  call('ZCOUNT', key.incoming, decimal(request.implausible_from), '+inf'),
})
