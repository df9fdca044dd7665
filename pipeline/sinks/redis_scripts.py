"""The Lua scripts of the Redis sink.

Redis runs a script without interruption, but does not undo one that fails. So each script makes all its
checks before its first change, and sets `unfinished` while it works: a table left that way is rebuilt.
Setting that flag is also the moment at which a full server refuses the script, since later commands in a
script are let through.

KEYS are the table's description, its positions and its set of rows. ARGV[1] starts the key of every row.
"""

_SHARED = """
local about, positions, index, prefix = KEYS[1], KEYS[2], KEYS[3], ARGV[1]

local function field(name) return redis.call('HGET', about, name) end

local function any_gone(ids)
  for _, id in ipairs(ids) do
    if redis.call('EXISTS', prefix .. id) == 0 then return true end
  end
  return false
end

local function damage()
  if not field('epoch') then return 'its description is gone' end
  if field('unfinished') then return 'a change to it failed halfway' end
  if redis.call('HLEN', positions) ~= tonumber(field('partitions')) then return 'its positions are gone' end
  if redis.call('SCARD', index) ~= tonumber(field('rows')) then return 'its set of rows was changed' end
  if any_gone(redis.call('SRANDMEMBER', index, 8)) then return 'some of its rows are gone' end
  return false
end

local function finish()
  redis.call('HSET', about, 'rows', redis.call('SCARD', index), 'partitions', redis.call('HLEN', positions))
  redis.call('HDEL', about, 'unfinished')
end
"""

INSPECT = f"""{_SHARED}
local ours = redis.call('EXISTS', about, positions, index)
return {{ours, damage() or '', redis.call('HGETALL', about), redis.call('HGETALL', positions)}}
"""

# ARGV[2] is a cursor. Returns the next one, or "gone".
AUDIT = f"""{_SHARED}
local page = redis.call('SSCAN', index, ARGV[2], 'COUNT', 2000)
return any_gone(page[2]) and 'gone' or page[1]
"""

# ARGV[2] and [3] are the epoch and layout that the caller saw, [4] is the new layout.
WIDEN = f"""{_SHARED}
if field('epoch') ~= ARGV[2] or field('layout') ~= ARGV[3] then return 0 end
redis.call('HSET', about, 'layout', ARGV[4])
return 1
"""

# ARGV[2] is the epoch that the caller saw, [3] matches every row's key, and the rest is the new description.
RESET = f"""{_SHARED}
if (field('epoch') or '') ~= ARGV[2] then return 0 end
local listed = not field('unfinished') and redis.call('SCARD', index) == tonumber(field('rows'))
local new = redis.call('EXISTS', about, positions, index) == 0
redis.call('HSET', about, 'unfinished', 1)
if listed then
  for _, id in ipairs(redis.call('SMEMBERS', index)) do redis.call('UNLINK', prefix .. id) end
elseif not new then
  local cursor = '0'
  repeat
    local page = redis.call('SCAN', cursor, 'MATCH', ARGV[3], 'COUNT', 2000, 'TYPE', 'hash')
    for _, key in ipairs(page[2]) do redis.call('UNLINK', key) end
    cursor = page[1]
  until cursor == '0'
end
redis.call('UNLINK', positions, index)
redis.call('HSET', about, unpack(ARGV, 4))
finish()
return 1
"""

# ARGV[2] is the epoch that the caller opened, and [3] the batch as JSON. A row is its id, then names and
# values. Numbers travel as text, since Lua would round them.
WRITE = f"""{_SHARED}
local reason = damage()
if reason then return {{'fenced', reason}} end
if field('epoch') ~= ARGV[2] then return {{'fenced', 'it was cleared after it was opened'}} end
local batch = cjson.decode(ARGV[3])
for partition, position in pairs(batch.expected) do
  if (redis.call('HGET', positions, partition) or '') ~= position then
    return {{'fenced', 'another worker has written partition ' .. partition}}
  end
end

local refused, present = {{'refused'}}, {{}}
for at, row in ipairs(batch.rows) do
  present[at] = redis.call('SISMEMBER', index, row[1]) == 1
  if not present[at] and redis.call('EXISTS', prefix .. row[1]) == 1 then refused[#refused + 1] = at end
end
if #refused > 1 or batch.check_only then return refused end

redis.call('HSET', about, 'unfinished', 1)
for _, id in ipairs(batch.deletes) do
  if redis.call('SREM', index, id) == 1 then redis.call('UNLINK', prefix .. id) end
end
for at, row in ipairs(batch.rows) do
  if present[at] then redis.call('UNLINK', prefix .. row[1]) else redis.call('SADD', index, row[1]) end
  redis.call('HSET', prefix .. row[1], unpack(row, 2))
end
for partition, position in pairs(batch.positions) do redis.call('HSET', positions, partition, position) end
finish()
return {{'written'}}
"""
