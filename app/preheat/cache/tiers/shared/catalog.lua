-- One tenant's catalog of snapshots. Each call is atomic, and its keys share a slot. docs/snapshot-format.md has them.
local runs, facts, used, ends = unpack(KEYS)
local operation, now = ARGV[1], tonumber(ARGV[2])
local PAGE, KEY, RUN_PAGES = 64, 32, 32 -- bytes of a page's tokens and of a key; the most pages in a snapshot
local FACTS = "<I4I4I4" -- size, first position, longest age

local function id_of(run)
    return redis.sha1hex(run)
end

local function remove(id)
    local known = redis.call("HGET", facts, id)
    if known then
        redis.call("ZREM", runs, string.sub(known, 13))
        redis.call("HINCRBY", facts, "bytes", -struct.unpack("<I4", known))
        redis.call("HDEL", facts, id)
    end
    redis.call("ZREM", used, id)
    redis.call("ZREM", ends, id)
end

-- `rank` is its last use, or the end of its pin. The catalog itself lasts as long as its last snapshot.
local function renew(id, rank, age)
    redis.call("ZADD", used, "GT", rank, id)
    redis.call("ZADD", ends, "GT", now + age, id)
    local last = redis.call("ZRANGE", ends, -1, -1, "WITHSCORES")[2]
    for _, key in ipairs(KEYS) do
        redis.call("EXPIRE", key, math.ceil(last - now) + 1)
    end
end

-- The snapshots that start at each of some pages, and come closest to the tokens from there on.
if operation == "find" then
    local parents, tokens, labels = ARGV[3], ARGV[4], ARGV[5]
    local found, page, reach = {}, 0, 0
    while page <= reach and page < #parents / KEY do
        local next_page = page + 1
        local parent = string.sub(parents, page * KEY + 1, (page + 1) * KEY)
        local own = parent .. string.sub(tokens, page * PAGE + 1, (page + RUN_PAGES) * PAGE)
        local beyond = "[" .. parent .. string.rep("\255", PAGE + 1)
        local near = redis.call("ZRANGEBYLEX", runs, "[" .. own, beyond, "LIMIT", 0, 1)
        near[#near + 1] = redis.call("ZREVRANGEBYLEX", runs, "(" .. own, "[" .. parent, "LIMIT", 0, 1)[1]
        if labels and #near > 0 then
            for _, run in ipairs(redis.call("ZRANGEBYLEX", runs, "[" .. parent .. labels, beyond, "LIMIT", 0, 1024)) do
                near[#near + 1] = run
            end
        end
        for _, run in ipairs(near) do
            local id = id_of(run)
            local known, rank = redis.call("HGET", facts, id), redis.call("ZSCORE", used, id)
            if known and rank and tonumber(redis.call("ZSCORE", ends, id) or 0) > now then
                found[#found + 1] = { known, rank }
                if string.sub(run, 1, KEY + PAGE) == string.sub(own, 1, KEY + PAGE) then
                    reach = page + RUN_PAGES
                end
                if not labels and run == string.sub(own, 1, #run) then -- no branch off it can come closer
                    next_page = math.max(next_page, page + math.floor((#run - KEY) / PAGE))
                end
            end
        end
        page = next_page
    end
    return found
end

if operation == "add" then
    local known = ARGV[3]
    local id, size, _, age = id_of(string.sub(known, 13)), struct.unpack(FACTS, known)
    local rank = math.max(ARGV[4], redis.call("ZSCORE", used, id) or 0)
    remove(id)
    redis.call("ZADD", runs, 0, string.sub(known, 13))
    redis.call("HSET", facts, id, known)
    redis.call("HINCRBY", facts, "bytes", size)
    renew(id, rank, age)
    return {}
end

-- Takes an id, a rank and an age for each. Returns the ids that it does not have.
if operation == "touch" then
    local missing = {}
    for at = 3, #ARGV, 3 do
        if redis.call("HEXISTS", facts, ARGV[at]) == 1 then
            renew(ARGV[at], ARGV[at + 1], ARGV[at + 2])
        else
            missing[#missing + 1] = ARGV[at]
        end
    end
    return missing
end

-- Removes the ids that are named, what has expired, and then the lowest ranks until the rest fits the limit.
-- Returns the bytes that are left, all the removed ids, and the evicted ones' ranks.
if operation == "trim" then
    local gone, ranks = redis.call("ZRANGEBYSCORE", ends, "-inf", now, "LIMIT", 0, 1024), {}
    for at = 4, #ARGV do
        gone[#gone + 1] = ARGV[at]
    end
    for _, id in ipairs(gone) do
        remove(id)
    end
    while #ranks < 1024 and tonumber(redis.call("HGET", facts, "bytes") or 0) > tonumber(ARGV[3]) do
        local lowest = redis.call("ZRANGE", used, 0, 0, "WITHSCORES")
        if #lowest == 0 then -- the server has evicted a part of the catalog
            redis.call("DEL", unpack(KEYS))
            break
        end
        remove(lowest[1])
        gone[#gone + 1], ranks[#ranks + 1] = lowest[1], lowest[2]
    end
    return { tonumber(redis.call("HGET", facts, "bytes") or 0), gone, ranks }
end
