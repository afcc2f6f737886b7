"""Every error that preheat raises on purpose. A message says what was wrong and what to do about it."""


class PreheatError(Exception):
    """Catching this catches every error below."""


class StartupError(PreheatError):
    """The configuration or a model cannot be served."""


class DeviceError(PreheatError):
    """The device is lost, or cannot do what was asked."""


class OutOfDeviceMemory(DeviceError):
    """The device has no room for an allocation."""


class RequestError(PreheatError):
    """One request failed. `code` is for programs, and `param` names the field at fault."""

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


class InvalidRequest(RequestError):
    """The request is malformed, or asks for what the model cannot do (HTTP 400)."""


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room for a reply in the model's context."""

    CODE = "context_length_exceeded"

    def __init__(self, prompt_tokens: int, context: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, and the prompt takes {prompt_tokens}, "
            f"which leaves none for a reply. Shorten the {param}.",
            code=self.CODE,
            param=param,
        )
        self.prompt_tokens = prompt_tokens
        self.context = context


class Unauthorized(RequestError):
    """The API key is missing or unknown (HTTP 401)."""


class Forbidden(RequestError):
    """The sender may not do this (HTTP 403)."""


class NotFound(RequestError):
    """The model, response or tenant does not exist, as far as this key can see (HTTP 404)."""


class TooSlow(RequestError):
    """The client did not send its request in time (HTTP 408)."""


class TooLarge(RequestError):
    """The request is over a limit on its size (HTTP 413)."""


class Overloaded(RequestError):
    """The model's queue is full, or the tenant is at a rate limit. A later try may succeed (HTTP 429)."""


class BadGateway(RequestError):
    """A server behind preheat could not be reached, or gave an answer that cannot be used (HTTP 502)."""


class Unavailable(RequestError):
    """The model or the server cannot answer now, through no fault of the request (HTTP 503)."""


class EngineLost(Unavailable):
    """The connection to a managed engine has failed, which means that its process has ended."""

    def __init__(self, engine: str) -> None:
        super().__init__(f"{engine} has stopped, and is being restarted. Try again shortly.", code="engine_lost")
