"""The operator's page. It holds no figures itself, so it needs no key."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi.responses import HTMLResponse

_PAGE = files(__package__).joinpath("dashboard.html").read_text(encoding="utf-8")


def _hash(tag: str) -> str:
    [content] = re.findall(f"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_hash('script')}; style-src {_hash('style')}; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


async def dashboard() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY, "x-content-type-options": "nosniff"})
