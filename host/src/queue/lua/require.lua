-- `require`, which Redis does not have. Every script starts with this file, and `bundle.rs` then fills `loaders`.
--
-- Redis runs a script from its first line at every call, and defining a module's functions takes a few microseconds.
-- So a module is loaded only when something first reads from it.

local loaders, modules = {}, {} -- luacheck: ignore loaders

local LOAD_ON_FIRST_USE = {
  __index = function(stand_in, field)
    local name = rawget(stand_in, 1)
    modules[name] = loaders[name]()
    return setmetatable(stand_in, { __index = modules[name] })[field]
  end,
}

local function require(name) -- luacheck: no unused
  modules[name] = modules[name] or setmetatable({ name }, LOAD_ON_FIRST_USE)
  return modules[name]
end
