"""Lists the devices that a benchmark's --device accepts, and says how much room KV takes on each."""

from preheat.backends.embedded.models import describe_model
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json

KV_ELEMENT_BYTES = {"cpu": 4, "gpu": 2, "cuda": 2}
DEVICES = tuple(KV_ELEMENT_BYTES)
_TIER_ELEMENT_BYTES = 2


def kv_bytes_per_token(model: str, device: str | None = None) -> int:
    """Returns the size of one token's KV on a device. With no device, it is the 16-bit size that the tiers keep."""
    config = read_json(find_model(model, TEXT_FILES) / "config.json")
    tier_bytes = describe_model(config).cache_spec.row_layout.token_bytes
    return tier_bytes * KV_ELEMENT_BYTES[device] // _TIER_ELEMENT_BYTES if device else tier_bytes
