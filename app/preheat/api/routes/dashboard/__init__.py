"""Serves the operator's dashboard. The page fetches its figures with a key that is typed in, so it needs none itself.

The style sheet and the scripts that `index.html` names are put into it, so that the page is one response, works under
any prefix of a proxy, and has a Content Security Policy that allows exactly that code.
"""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi.responses import HTMLResponse

_REFERENCES = {"style": r'<link rel="stylesheet" href="(.+?)">', "script": r'<script src="(.+?)"></script>'}


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _assemble() -> tuple[str, str]:
    """Returns the page with its files inlined, and its Content Security Policy."""
    page = _read("index.html")
    directives = ["default-src 'none'"]
    for tag, pattern in _REFERENCES.items():
        hashes = []
        for reference in re.finditer(pattern, page):
            content = _read(reference[1])
            page = page.replace(reference[0], f"<{tag}>{content}</{tag}>")
            digest = hashlib.sha256(content.encode()).digest()
            hashes.append(f"'sha256-{base64.b64encode(digest).decode()}'")
        directives.append(f"{tag}-src {' '.join(hashes)}")
    directives += ["img-src data:", "connect-src 'self'", "base-uri 'none'", "form-action 'none'"]
    return page, "; ".join([*directives, "frame-ancestors 'none'"])


_PAGE, _CONTENT_SECURITY_POLICY = _assemble()


async def dashboard() -> HTMLResponse:
    headers = {"content-security-policy": _CONTENT_SECURITY_POLICY, "x-content-type-options": "nosniff"}
    return HTMLResponse(_PAGE, headers=headers)
