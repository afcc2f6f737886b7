"""This module recognizes the variables with which Kubernetes and Docker tell a container where a service is.

They begin with the service's name, so those of a service named `preheat` or `preheat-valkey` look like settings.
"""

import re
from collections.abc import Mapping

_PORT = r"_PORT(_\d+_(TCP|UDP|SCTP))?"
_ANNOUNCEMENTS = (
    re.compile(rf"(?P<service>\w+?){_PORT}=(tcp|udp|sctp)://\S+:\d+"),
    re.compile(r"(?P<service>\w+)_NAME=/[\w.-]+/[\w.-]+"),  # Docker sets this even for a container with no ports
)
"""A variable that matches one of these, with its value, shows that a service is linked."""
_OTHER_SUFFIXES = re.compile(r"_SERVICE_HOST|_SERVICE_PORT(_\w+)?|_PORT_\d+_(TCP|UDP|SCTP)_\w+|_ENV_.+")


def without_service_links(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that do not come from a link. A `PREHEAT_PORT` that is a number is among them."""
    services = set()
    others = {}
    for variable, value in environment.items():
        matches = (pattern.fullmatch(f"{variable}={value}") for pattern in _ANNOUNCEMENTS)
        if announcement := next(filter(None, matches), None):
            services.add(announcement["service"])
        else:
            others[variable] = value
    return {
        variable: value
        for variable, value in others.items()
        if not any(_describes(variable, service) for service in services)
    }


def _describes(variable: str, service: str) -> bool:
    return variable.startswith(service) and _OTHER_SUFFIXES.fullmatch(variable, len(service)) is not None
