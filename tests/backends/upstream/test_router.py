"""These tests give the router prompts directly, without any server."""

import random

from preheat.api.protocol import CHAT
from preheat.backends.relay import RawRequest
from preheat.backends.upstream.prefixes import prefix_keys
from preheat.backends.upstream.prompt_history import prompt_parts
from preheat.backends.upstream.router import Router


class FakeReplica:
    """This has the one attribute of a replica that the router reads."""

    in_flight = 0


def route(router, pool, contents):
    """Routes a conversation of user messages with these contents, and returns the replica that it went to."""
    messages = [{"role": "user", "content": content} for content in contents]
    request = RawRequest("POST", CHAT.route, {"messages": messages}, {}, CHAT.relay)
    keys = prefix_keys(b"salt", prompt_parts(request))
    replica = router.choose(keys, "tenant", pool)
    router.record(keys, "tenant", replica)
    return replica


def test_one_long_conversation_stays_until_its_replica_is_overloaded():
    pool = [FakeReplica() for _ in range(4)]
    router = Router(pool)
    [first_replica] = {route(router, pool, ["x"] * turns) for turns in range(1, 200)}

    first_replica.in_flight = 9
    second_replica = route(router, pool, ["x"] * 200)
    assert second_replica is not first_replica

    first_replica.in_flight = 0
    assert route(router, pool, ["x"] * 201) is second_replica


def test_questions_on_a_document_go_to_fewer_than_two_replicas_on_average():
    num_documents = 40
    rng = random.Random(0)
    pool = [FakeReplica() for _ in range(4)]
    router = Router(pool)
    cached_copies = set()
    for question in range(2000):
        document = rng.randrange(num_documents)
        replica = route(router, pool, [f"{document} " * 2000 + str(question)])
        cached_copies.add((document, replica))
    assert len(cached_copies) < 2 * num_documents
