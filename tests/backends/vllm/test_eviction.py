"""Tests the order in which chunks leave vLLM's region."""

from types import SimpleNamespace

from preheat.backends.vllm.plugin.eviction import RecentChunks


def holding(keys):
    chunks = RecentChunks(len(keys))
    for key in keys:
        chunks.insert(key, SimpleNamespace(ref_cnt=0), None)
    return chunks


def evicted_keys(chunks, count, protected=""):
    return "".join(key for key, _ in chunks.evict(count, protected))


def test_a_prompt_that_is_used_outlasts_the_others_and_loses_its_end_first():
    chunks = holding("abcxy")
    chunks.on_request_access(iter("abcd"), None)
    assert evicted_keys(chunks, 4) == "xycb"
    assert [key for key in "abcdxy" if chunks.get(key)] == ["a"]


def test_a_chunk_that_is_busy_or_protected_stays_and_an_eviction_that_falls_short_takes_nothing():
    chunks = holding("abcde")
    chunks.get("a").ref_cnt, chunks.get("b").ref_cnt = -1, 1
    assert chunks.evict(3, "c") is None
    assert evicted_keys(chunks, 2, "c") == "de"
