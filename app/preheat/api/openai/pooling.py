"""`POST /v1/embeddings`, as OpenAI has it, and `POST /v1/rerank`, as Cohere and Jina have it."""

import base64
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictInt, StrictStr

from preheat.api.openai.fields import Envelope, invalid
from preheat.api.translator import Json, Translator
from preheat.chat import GenerationRequest
from preheat.events import ChatEvent, Pooled

MAX_INPUTS = 2048

_Text = Annotated[StrictStr, Field(min_length=1)]
_Tokens = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]


def _as_inputs(value: Any) -> Any:
    is_single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_single else value


def _as_text(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class EmbeddingsBody(Envelope):
    input: Annotated[
        list[_Text | _Tokens],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_inputs, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class RerankBody(Envelope):
    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | dict[str, str])]],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    ]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


class PoolingTranslator(Translator):
    """These routes answer with one `Pooled` event, and never stream."""

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        raise NotImplementedError

    def chunks(self, event: ChatEvent) -> list[Json]:
        raise NotImplementedError

    def pooled(self, event: Pooled) -> Json:
        usage = {"prompt_tokens": event.tokens, "total_tokens": event.tokens}
        return {"object": "list", "model": self.model, **self._results(event.values), "usage": usage}

    def _results(self, values: Sequence[Sequence[float]]) -> Json:
        raise NotImplementedError


class EmbeddingsTranslator(PoolingTranslator):
    def parse(self, media: Collection[str]) -> GenerationRequest:
        self._body = body = EmbeddingsBody.read(self.fields)
        return GenerationRequest([each if isinstance(each, str) else tuple(each) for each in body.input], "input")

    def _results(self, values: Sequence[Sequence[float]]) -> Json:
        return {
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
                for index, vector in enumerate(values)
            ]
        }

    def _encoded(self, values: Sequence[float]) -> Any:
        vector, dimensions = np.asarray(values, "<f4"), self._body.dimensions
        if dimensions and dimensions > len(vector):
            raise invalid("dimensions", f"this model's embeddings have {len(vector)}")
        if dimensions and dimensions < len(vector):
            vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
        return (
            base64.b64encode(vector.tobytes()).decode() if self._body.encoding_format == "base64" else vector.tolist()
        )


class RerankTranslator(PoolingTranslator):
    def parse(self, media: Collection[str]) -> GenerationRequest:
        self._body = body = RerankBody.read(self.fields)
        return GenerationRequest(body.documents, "documents", query=body.query)

    def _results(self, values: Sequence[Sequence[float]]) -> Json:
        body, results = self._body, []
        for index in sorted(range(len(values)), key=lambda index: -values[index][0])[: body.top_n]:
            document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
            results.append({"index": index, "relevance_score": values[index][0], **document})
        return {"results": results}
