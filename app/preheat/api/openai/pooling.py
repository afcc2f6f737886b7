"""The bodies and translators of `POST /v1/embeddings`, OpenAI's API, and `POST /v1/rerank`, Cohere's and Jina's."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictInt, StrictStr

from preheat.api.openai.fields import Envelope, invalid
from preheat.api.translator import Json, PoolingTranslator, TranslatorInput
from preheat.chat import GenerationRequest
from preheat.events import Pooled

MAX_INPUTS = 2048

_Text = Annotated[StrictStr, Field(min_length=1)]
_Tokens = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]


def _as_inputs(value: Any) -> Any:
    """Wraps a lone input, which is a string or a list of token ids, in a list."""
    is_single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_single else value


def _as_text(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class EmbeddingsBody(Envelope):
    """This body asks for one embedding of each input, which is a text or a list of token ids."""

    input: Annotated[
        list[_Text | _Tokens],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_inputs, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class RerankBody(Envelope):
    """This body asks how relevant each document is to the query."""

    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | dict[str, str])]],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    ]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


class EmbeddingsTranslator(PoolingTranslator):
    """Reads an embeddings body, and writes the vectors in the order of its inputs."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        self._body = body = EmbeddingsBody.read(source.fields)
        inputs = [item if isinstance(item, str) else tuple(item) for item in body.input]
        self.request = GenerationRequest(inputs, "input")

    def whole(self, pooled: Pooled) -> Json:
        embeddings = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(pooled.values)
        ]
        return {"object": "list", "model": self.model, "data": embeddings, "usage": _usage(pooled)}

    def _encoded(self, values: Sequence[float]) -> Any:
        """Returns a vector as floats or base64. If fewer dimensions were asked for, it is cut and normalized again."""
        vector = np.asarray(values, "<f4")
        dimensions = self._body.dimensions
        if dimensions and dimensions > len(vector):
            raise invalid("dimensions", f"this model's embeddings have {len(vector)}")
        if dimensions and dimensions < len(vector):
            vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()


class RerankTranslator(PoolingTranslator):
    """Reads a rerank body, and writes the documents' scores with the most relevant first."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        self._body = body = RerankBody.read(source.fields)
        self.request = GenerationRequest(body.documents, "documents", query=body.query)

    def whole(self, pooled: Pooled) -> Json:
        scores = [values[0] for values in pooled.values]
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best_first[: self._body.top_n]:
            result: Json = {"index": index, "relevance_score": scores[index]}
            if self._body.return_documents:
                result["document"] = {"text": self._body.documents[index]}
            results.append(result)
        return {"object": "list", "model": self.model, "results": results, "usage": _usage(pooled)}


def _usage(pooled: Pooled) -> Json:
    return {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens}
