-- Cancels scheduled and running tasks.

return change_each(function(t)
  local pending = t.state == SCHEDULED or t.state == RUNNING
  cancel(t, t.state == RUNNING and 'cancelled while it ran' or 'cancelled')
  return pending
end)
