"""Writes the token counts and log probabilities that several of OpenAI's APIs report in the same form."""

from preheat.api.translator import Json
from preheat.events import Finished, Logprob


def completion_usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt.tokens,
        "completion_tokens": end.completion_tokens,
        "total_tokens": end.prompt.tokens + end.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": end.prompt.cached, "cache_write_tokens": end.prompt.written},
        "completion_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
    }


def logprob_json(entry: Logprob) -> Json:
    """Describes a generated token together with its most likely alternatives."""
    return _token_json(entry) | {"top_logprobs": [_token_json(alternative) for alternative in entry.top]}


def _token_json(entry: Logprob) -> Json:
    return {"token": entry.token.decode(errors="replace"), "bytes": list(entry.token), "logprob": entry.logprob}
