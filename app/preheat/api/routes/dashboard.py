"""Serves the operator's dashboard. The page fetches its figures from /cache/stats, so it needs no key itself."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi.responses import HTMLResponse

_PAGE = files(__package__).joinpath("dashboard.html").read_text(encoding="utf-8")


def _hash_source(tag: str) -> str:
    """Returns the hash by which a Content Security Policy allows the page's one inline element with this tag."""
    [content] = re.findall(f"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    digest = hashlib.sha256(content.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src {_hash_source('script')}; style-src {_hash_source('style')}; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


async def dashboard() -> HTMLResponse:
    headers = {"content-security-policy": _CONTENT_SECURITY_POLICY, "x-content-type-options": "nosniff"}
    return HTMLResponse(_PAGE, headers=headers)
