"""The upstream backend relays requests to a pool of OpenAI-compatible servers, which keep their own KV caches.

backend.py         tries one replica after another, until one answers
router.py          chooses the replica, by the prompt's hashes from prefixes.py
rewriter.py        writes the body and headers that a replica is sent, with the salt from salt.py
attempt.py         sends one request to one replica, and passes its answer on
replica.py         holds one server's connections and health; kinds.py says what each kind of server takes
prompt_history.py  remembers recent prompts, to explain misses
"""
