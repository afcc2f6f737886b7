"""This module derives the salts with which an upstream keeps each namespace's cache apart from the others'."""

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

_SECRET_BYTES = 32


class Salts:
    """A salt is a keyed hash. It stays the same across restarts, and cannot be guessed without the server's secret."""

    def __init__(self, settings: Settings) -> None:
        if settings.salt_key:
            secret = settings.salt_key.get_secret_value()
        else:
            secret = _read_or_create_secret(settings.cache_dir)
        self._key = blake3(secret.encode(), derive_key_context="preheat upstream salt v1").digest()

    def derive(self, scope: CacheScope, purge_marks: list[str | None]) -> str:
        """Returns the scope's salt. A purge changes it, so that what the upstream still holds can never hit again."""
        fields: list[object] = [scope.tenant, scope.salt, sorted(scope.partition)]
        if any(purge_marks):
            fields.append(purge_marks)
        return blake3(json.dumps(fields).encode(), key=self._key).hexdigest()


def _read_or_create_secret(cache_dir: Path) -> str:
    """Returns the secret that is kept in the cache's folder. If none can be kept, it lasts only for this process."""
    path = SnapshotFolder(cache_dir).secret_path
    new_secret = secrets.token_hex(_SECRET_BYTES)
    try:
        if not path.exists() or path.stat().st_size == 0:
            cache_dir.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(new_secret)
        return path.read_text(errors="replace").strip() or new_secret
    except OSError as error:
        logger.warning("Cannot keep %s: %s. Upstreams will miss after a restart, unless salt_key is set", path, error)
        return new_secret
