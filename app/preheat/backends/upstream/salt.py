"""Each namespace's secret value: the same until a purge, and unguessable without the server's key."""

import json
import logging
import os
import secrets
from pathlib import Path

from blake3 import blake3

from preheat.cache import SnapshotFolder
from preheat.config import Settings
from preheat.identity import CacheScope

logger = logging.getLogger(__name__)


class Salts:
    def __init__(self, settings: Settings) -> None:
        secret = settings.salt_key.get_secret_value() if settings.salt_key else _stored(settings.cache_dir)
        self._key = blake3(secret.encode(), derive_key_context="preheat upstream salt v1").digest()

    def of(self, scope: CacheScope, purge_marks: list[str | None]) -> str:
        """A purge changes its tenant's salts, so that what the upstream still holds can never hit again."""
        fields: list[object] = [scope.tenant, scope.salt, sorted(scope.partition)]
        if any(purge_marks):
            fields.append(purge_marks)
        return blake3(json.dumps(fields).encode(), key=self._key).hexdigest()


def _stored(folder: Path) -> str:
    path, fresh = SnapshotFolder(folder).secret_path, secrets.token_hex(32)
    try:
        if not (path.exists() and path.stat().st_size):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(fresh)
        return path.read_text(errors="replace").strip() or fresh
    except OSError as error:
        logger.warning("Cannot keep %s: %s. Upstreams will miss after a restart, unless salt_key is set", path, error)
        return fresh
