-- Gives scheduled tasks another due time.
-- request: at or delay

return change_each(function(t)
  if t.state ~= SCHEDULED then
    return false
  end
  withdraw(t)
  t.lane = ''
  if t.ran or t.lost > 0 then
    t.due = due_time(request)
  else
    t.first_due, t.due = due_time(request), 0
    write('HSET', key.tasks, t.id, struct.pack('>I6', t.first_due) .. string.sub(t.spec, DUE_BYTES + 1))
  end
  if t.started > 0 or t.ran then
    save(t)
  end
  enqueue(t)
  return true
end)
