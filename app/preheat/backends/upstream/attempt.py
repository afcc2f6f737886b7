"""This module sends one request to one replica, and turns the replica's answer into events for the client."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from preheat.backends.relay import RawRequest
from preheat.backends.relaying.answers import read_answer
from preheat.backends.relaying.connections import CONNECTION_ERRORS
from preheat.backends.upstream.replica import Replica, describe_connection_error
from preheat.backends.upstream.rewriter import RequestRewriter
from preheat.errors import BadGateway
from preheat.events import RelayedBody, RelayedEvent, RelayEvent, UpstreamUsage
from preheat.frontend.blocking import run_blocking
from preheat.utils.fair_lru import FairLRU
from preheat.utils.sse import event_data


class AttemptFailed(Exception):
    """The replica failed before the client saw any of its answer, so another replica may be tried."""

    def __init__(self, reason: str, answer: RelayedBody | None = None) -> None:
        super().__init__(reason)
        self.answer = answer
        """This is the replica's own error response, if the client may be given it when no replica is left."""


class Attempt:
    """An attempt relays one request to one replica, and reads the usage from the answer as it passes."""

    def __init__(
        self,
        replica: Replica,
        request: RawRequest,
        tenant: str,
        salt: str,
        rewriter: RequestRewriter,
        response_holders: FairLRU[str, Replica],
    ) -> None:
        """If the replica stores its response, the attempt enters the response's id in `response_holders`."""
        self._replica = replica
        self._request = request
        self._tenant = tenant
        self._salt = salt
        self._rewriter = rewriter
        self._response_holders = response_holders
        self._reader = request.rules.usage_reader(request.choices)

    async def events(self) -> AsyncGenerator[RelayEvent, None]:
        """Yields the replica's answer, whole or event by event, and its usage once.

        Raises `AttemptFailed` while another replica can still take over, and `BadGateway` once the client has been sent
        a part of the answer.
        """
        replica = self._replica
        request = self._request
        reader = self._reader
        if replica.may_be_starting:
            await self._identify_replica()
        headers = self._rewriter.headers(request, self._tenant)
        body = await run_blocking(self._rewriter.body, request, replica, self._salt, inline=not request.is_large)

        has_sent_data = False
        has_sent_usage = False
        try:
            async with replica.request(request.method, request.path, body, headers) as response:
                if response.ok:
                    replica.has_answered = True
                async with aclosing(read_answer(response, reader)) as events:
                    async for event in events:
                        self._remember_response_id()
                        if isinstance(event, RelayedBody):
                            _check_status(event)
                            replica.requests += 1
                            yield event
                            return
                        if isinstance(event, UpstreamUsage):
                            has_sent_usage = True
                            event = self._with_real_counts(event)
                        elif not has_sent_data and isinstance(event, RelayedEvent) and event_data(event.content):
                            has_sent_data = True
                            replica.requests += 1
                        yield event
            problem = "its stream ended with no finish reason"
        except CONNECTION_ERRORS as error:
            problem = describe_connection_error(error)
            replica.set_fault(problem)

        if not has_sent_data:
            raise AttemptFailed(problem)
        if not has_sent_usage:
            yield self._with_real_counts(reader.usage)
        if not reader.is_complete:
            raise BadGateway(f"The upstream did not finish its answer: {problem}.", code="upstream_failed")

    async def _identify_replica(self) -> None:
        """Asks the replica what kind of server it is, so that no request goes without a salt that it would take."""
        await self._replica.check_health()
        if not self._replica.can_be_salted:
            raise AttemptFailed(self._replica.fault or "it does not list its models")

    def _remember_response_id(self) -> None:
        if self._reader.response_id:
            self._response_holders.put(self._tenant, self._reader.response_id, self._replica)

    def _with_real_counts(self, usage: UpstreamUsage) -> UpstreamUsage:
        """Returns the usage, without the cached tokens if this kind of server does not really count them."""
        if self._replica.kind in self._request.rules.kinds_without_hit_counts:
            return replace(usage, cached=None)
        return usage


def _check_status(answer: RelayedBody) -> None:
    """Raises `AttemptFailed` if an answer's status says that the replica is at fault."""
    status = answer.status
    # The client never sees these two answers. They are no fault of its own, and their text may quote preheat's key.
    if status == 401:
        raise AttemptFailed("it refuses preheat's key")
    if 300 <= status < 400:
        raise AttemptFailed("it redirects elsewhere")
    if status == 429 or status >= 500:
        raise AttemptFailed(f"it answers {status}", answer)
