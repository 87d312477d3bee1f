-- Removes tasks that are not running, which frees their ids.

return change_each(function(t)
  if t.state == RUNNING then
    return false
  end
  erase(t)
  return true
end)
