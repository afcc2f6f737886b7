-- This script reads and changes one tenant's catalog of snapshots. Each call is atomic.
-- docs/snapshot-format.md describes the keys, which all lie in one slot of a cluster.
--
-- A snapshot's "run" is its parent page's key and then its packed tokens, and its id is the SHA-1 of that.
--   runs_key      sorted set of the runs, in the order of their bytes
--   facts_key     hash by id: the snapshot's size, first position and lifetime, and then its run
--   ranks_key     sorted set by id: the snapshot's last use, or the end of its pin. The lowest is evicted first
--   expiries_key  sorted set by id: when the snapshot expires
local runs_key, facts_key, ranks_key, expiries_key = unpack(KEYS)
local operation = ARGV[1]
local now = tonumber(ARGV[2])

local PAGE_BYTES = 64 -- A whole page's packed tokens take this many bytes.
local KEY_BYTES = 32
local MAX_RUN_PAGES = 32
local FACTS_FORMAT = "<I4I4I4"
local RUN_OFFSET = 13 -- The run starts at this byte of a snapshot's facts, counted from 1.
local BATCH = 1024 -- No step handles more snapshots than this, so that no call blocks the server for long.

local function total_bytes()
    return tonumber(redis.call("HGET", facts_key, "bytes") or 0)
end

local function remove(id)
    local facts = redis.call("HGET", facts_key, id)
    if facts then
        redis.call("ZREM", runs_key, string.sub(facts, RUN_OFFSET))
        redis.call("HINCRBY", facts_key, "bytes", -struct.unpack("<I4", facts))
        redis.call("HDEL", facts_key, id)
    end
    redis.call("ZREM", ranks_key, id)
    redis.call("ZREM", expiries_key, id)
end

-- Raises a snapshot's rank and expiry, and never lowers them. The catalog itself expires with its last snapshot.
local function renew(id, rank, lifetime)
    redis.call("ZADD", ranks_key, "GT", rank, id)
    redis.call("ZADD", expiries_key, "GT", now + lifetime, id)
    local last_expiry = redis.call("ZRANGE", expiries_key, -1, -1, "WITHSCORES")[2]
    for _, key in ipairs(KEYS) do
        redis.call("EXPIRE", key, math.ceil(last_expiry - now) + 1)
    end
end

-- Returns the runs under one parent that come closest to the wanted run, which are its two neighbours in the sorted
-- set. With a label prefix, it adds the parent's checkpoints.
local function closest_runs(parent, wanted, label_prefix)
    local after_all = "[" .. parent .. string.rep("\255", PAGE_BYTES + 1)
    local runs = redis.call("ZRANGEBYLEX", runs_key, "[" .. wanted, after_all, "LIMIT", 0, 1)
    runs[#runs + 1] = redis.call("ZREVRANGEBYLEX", runs_key, "(" .. wanted, "[" .. parent, "LIMIT", 0, 1)[1]
    if label_prefix and #runs > 0 then
        local first_label = "[" .. parent .. label_prefix
        for _, run in ipairs(redis.call("ZRANGEBYLEX", runs_key, first_label, after_all, "LIMIT", 0, BATCH)) do
            runs[#runs + 1] = run
        end
    end
    return runs
end

-- Takes the keys of a prompt's pages, the tokens after the first of those, and perhaps a label prefix.
-- Returns the facts and the rank of the snapshots that start after each page and come closest to the prompt.
if operation == "find" then
    local parent_keys, tokens, label_prefix = ARGV[3], ARGV[4], ARGV[5]
    local found = {}
    local page = 0
    local last_reachable_page = 0 -- The snapshots that were found so far may lead up to this page, but no further.
    while page <= last_reachable_page and page < #parent_keys / KEY_BYTES do
        local next_page = page + 1
        local parent = string.sub(parent_keys, page * KEY_BYTES + 1, (page + 1) * KEY_BYTES)
        local wanted = parent .. string.sub(tokens, page * PAGE_BYTES + 1, (page + MAX_RUN_PAGES) * PAGE_BYTES)
        for _, run in ipairs(closest_runs(parent, wanted, label_prefix)) do
            local id = redis.sha1hex(run)
            local facts = redis.call("HGET", facts_key, id)
            local rank = redis.call("ZSCORE", ranks_key, id)
            if facts and rank and tonumber(redis.call("ZSCORE", expiries_key, id) or 0) > now then
                found[#found + 1] = { facts, rank }
                if string.sub(run, 1, KEY_BYTES + PAGE_BYTES) == string.sub(wanted, 1, KEY_BYTES + PAGE_BYTES) then
                    last_reachable_page = page + MAX_RUN_PAGES
                end
                -- If the whole run matches, no branch off it can come closer, so its pages are skipped.
                if not label_prefix and run == string.sub(wanted, 1, #run) then
                    next_page = math.max(next_page, page + math.floor((#run - KEY_BYTES) / PAGE_BYTES))
                end
            end
        end
        page = next_page
    end
    return found
end

-- Takes a snapshot's facts and its rank, and lists it. If it was listed before, it keeps the higher rank.
if operation == "add" then
    local facts = ARGV[3]
    local run = string.sub(facts, RUN_OFFSET)
    local id = redis.sha1hex(run)
    local size, _, lifetime = struct.unpack(FACTS_FORMAT, facts)
    local rank = math.max(ARGV[4], redis.call("ZSCORE", ranks_key, id) or 0)
    remove(id)
    redis.call("ZADD", runs_key, 0, run)
    redis.call("HSET", facts_key, id, facts)
    redis.call("HINCRBY", facts_key, "bytes", size)
    renew(id, rank, lifetime)
    return {}
end

-- Takes an id, a rank and a lifetime for each snapshot, and renews it. Returns the ids that are not listed.
if operation == "touch" then
    local unlisted_ids = {}
    for index = 3, #ARGV, 3 do
        local id = ARGV[index]
        if redis.call("HEXISTS", facts_key, id) == 1 then
            renew(id, ARGV[index + 1], ARGV[index + 2])
        else
            unlisted_ids[#unlisted_ids + 1] = id
        end
    end
    return unlisted_ids
end

-- Takes a limit in bytes, and ids. Removes those ids, what has expired, and then the lowest ranks until the rest fits.
-- Returns the bytes that are left, all the removed ids, and the ranks of those that had to go for lack of room.
if operation == "trim" then
    local max_bytes = tonumber(ARGV[3])
    local removed_ids = redis.call("ZRANGEBYSCORE", expiries_key, "-inf", now, "LIMIT", 0, BATCH)
    local evicted_ranks = {}
    for index = 4, #ARGV do
        removed_ids[#removed_ids + 1] = ARGV[index]
    end
    for _, id in ipairs(removed_ids) do
        remove(id)
    end
    while #evicted_ranks < BATCH and total_bytes() > max_bytes do
        local id, rank = unpack(redis.call("ZRANGE", ranks_key, 0, 0, "WITHSCORES"))
        if not id then -- The server has evicted a part of the catalog, so the other parts are of no use.
            redis.call("DEL", unpack(KEYS))
            break
        end
        remove(id)
        removed_ids[#removed_ids + 1] = id
        evicted_ranks[#evicted_ranks + 1] = rank
    end
    return { total_bytes(), removed_ids, evicted_ranks }
end
