-- Runs tasks again now, with every counter reset and their failures kept. Neither `expires` nor a missing
-- marker stops a task that someone asked for by hand.

return change_each(function(t)
  if t.state == RUNNING or t.executor == '' or (t.state == SCHEDULED and t.attempts == 0) then
    return false
  end
  if t.state == SCHEDULED then
    dequeue(t)
  else
    withdraw(t)
    write('HDEL', key.results, t.id)
  end
  t.attempts, t.lost, t.conflicts, t.finished, t.ran, t.error = 0, 0, 0, 0, true, ''
  wait_again(t, now)
  return true
end)
