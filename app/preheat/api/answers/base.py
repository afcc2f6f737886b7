"""What all the ways of answering share: the routed request, its admission, its parsing, and the record of its miss."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from preheat.api.body import INLINE_BODY_BYTES
from preheat.api.delivery import Answer
from preheat.api.protocol import Protocol
from preheat.api.translator import Translator, TranslatorInput
from preheat.backends.base import Backend, RelayingBackend
from preheat.cache import PurgeToken
from preheat.chat import MAX_CHOICES, Conversation, GenerationRequest
from preheat.errors import Unavailable
from preheat.events import Cause, Divergence, Explanation
from preheat.frontend.blocking import run_blocking
from preheat.frontend.input_processor import with_sorted_tools
from preheat.gateway import Gateway
from preheat.identity import CacheScope
from preheat.telemetry.misses import Miss
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.tenants import Tenant
from preheat.text.deferral import LineSplitter, defer_lines


@dataclass(frozen=True)
class RoutedRequest:
    """A request whose sender and model are known, and whose body has been read but not validated."""

    protocol: Protocol
    body: TranslatorInput
    tenant: Tenant
    scope: CacheScope
    purge_token: PurgeToken
    stats: RequestStats
    response_id: str | None
    """The id of the stored response that it continues, or asks about."""
    wants_stream: bool

    @property
    def model(self) -> str:
        return self.body.model

    @property
    def choices(self) -> int:
        return self.protocol.count_choices(self.body.fields)


class BackendAnswer(Answer):
    """Answers a request with one backend."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest) -> None:
        self.errors = routed.protocol.errors
        self._gateway = gateway
        self._routed = routed
        self._splitter = LineSplitter(gateway.defer_patterns(routed.model, routed.tenant))
        # A prompt is parsed and tokenized on the event loop only if that is quick, and holds up no other request.
        has_schemas = any(name in routed.body.fields for name in routed.protocol.schema_fields)
        is_quick = routed.stats.body_bytes <= INLINE_BODY_BYTES and routed.response_id is None and not has_schemas
        self._may_block = is_quick and gateway.admission.is_idle and not self._splitter.patterns

    @abstractmethod
    async def explain(self) -> Explanation:
        """Says how much of the request would hit. This reads the prompt as answering does, under the same limits."""

    def _admit(self, choices: int) -> AbstractContextManager[None]:
        routed = self._routed
        return self._gateway.admission.admit(routed.model, routed.tenant, routed.stats, min(choices, MAX_CHOICES))

    async def _parse(self, backend: Backend) -> tuple[Translator, GenerationRequest]:
        """Returns the translator that has read the body, and the request that the backend is to get."""
        # An upstream that was down at its last health check may be back, so it is tried all the same.
        if backend.unavailable_reason and not isinstance(backend, RelayingBackend):
            raise Unavailable(backend.unavailable_reason)
        return await run_blocking(self._read_request, inline=self._may_block)

    def _read_request(self) -> tuple[Translator, GenerationRequest]:
        """Reads the body, and applies the operator's mends for prompts that would miss."""
        translator = self._routed.protocol.translator(self._routed.body)
        self._routed.stats.skipped += translator.skipped
        request = translator.request
        if self._gateway.sorts_tools(self._routed.model):
            request = with_sorted_tools(request)
        prompt = request.prompts[0]
        if self._splitter.patterns and isinstance(prompt, Conversation):
            request = replace(request, prompts=[defer_lines(prompt, self._splitter)])
            self._note_undeferred_lines()
        return translator, request

    def _note_undeferred_lines(self) -> None:
        if self._splitter.has_left_lines:
            self._routed.stats.skipped.append("defer")

    def _record_miss(
        self,
        prompt_key: bytes,
        prompt_tokens: int | None,
        lost: Mapping[Cause, int | None],
        divergence: Divergence | None,
        *,
        is_final: bool = True,
    ) -> None:
        """Gives the response's headers the request's miss, if it has one, and enters that in the gateway's record."""
        routed = self._routed
        miss = Miss.of(routed.stats.id, routed.scope, routed.model, prompt_tokens, lost, divergence)
        routed.stats.miss = miss
        if routed.purge_token.is_current:
            self._gateway.misses.record(routed.tenant.name, routed.stats.id, miss, prompt_key, is_final=is_final)
