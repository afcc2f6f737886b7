"""Writes the token counts and log probabilities that several of OpenAI's APIs report in the same form."""

from preheat.api.translator import Json
from preheat.events import Finished, Logprob


def completion_usage(finished: Finished) -> Json:
    return {
        "prompt_tokens": finished.prompt.tokens,
        "completion_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt.tokens + finished.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": finished.prompt.cached,
            "cache_write_tokens": finished.prompt.written,
        },
        "completion_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
    }


def logprob_json(entry: Logprob) -> Json:
    """Describes a generated token together with its most likely alternatives."""
    return _token_json(entry) | {"top_logprobs": [_token_json(alternative) for alternative in entry.top]}


def _token_json(entry: Logprob) -> Json:
    return {"token": entry.token.decode(errors="replace"), "bytes": list(entry.token), "logprob": entry.logprob}
