"""The ways of answering a request. Each admits it before any heavy work, asks the backend, and counts what it used.

`generated`   a model of preheat's own answers, or pools, and the API's translator writes that out
`relayed`     an upstream gets the body and gives the answer, nearly byte for byte
`bridged`     an upstream does not speak the request's API, and is asked through chat completions
"""

from preheat.api.answers.base import BackendAnswer, RoutedRequest
from preheat.api.answers.bridged import BridgedAnswer
from preheat.api.answers.generated import GeneratedAnswer, PooledAnswer
from preheat.api.answers.relayed import RelayedAnswer

__all__ = ["BackendAnswer", "BridgedAnswer", "GeneratedAnswer", "PooledAnswer", "RelayedAnswer", "RoutedRequest"]
