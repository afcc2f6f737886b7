"""Every error that preheat raises on purpose. A message says what was wrong and what to do about it."""


class PreheatError(Exception):
    pass


class StartupError(PreheatError):
    """The configuration or a model cannot be served."""


class DeviceError(PreheatError):
    """The device is lost, or cannot do what was asked."""


class OutOfDeviceMemory(DeviceError):
    pass


class RequestError(PreheatError):
    """One request failed. `code` is for programs, and `param` names the field at fault."""

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


class InvalidRequest(RequestError):
    pass


class Unauthorized(RequestError):
    pass


class Forbidden(RequestError):
    pass


class NotFound(RequestError):
    pass


class TooSlow(RequestError):
    pass


class TooLarge(RequestError):
    pass


class Overloaded(RequestError):
    pass


class BadGateway(RequestError):
    pass


class Unavailable(RequestError):
    pass
