"""The banner tells the operator, at start-up, what is served and where prompts are kept."""

from preheat.gateway import Gateway
from preheat.utils.units import format_duration, format_size


def banner_text(gateway: Gateway, host: str, port: int) -> str:
    settings, backends = gateway.settings, gateway.backends
    rows = [("model", f"{name}: {backend.summary}") for name, backend in backends.items()]
    devices = dict.fromkeys(backend.device for backend in backends.values())
    rows += [("device", device) for device in devices if device]

    tiers = gateway.cache.prefixes.usage()
    budgets = [f"{name} {format_size(tier.capacity_bytes)}" for name, tier in tiers.items() if tier.capacity_bytes]
    if budgets:
        max_age = format_duration(settings.cache_max_age)
        rows.append(("cache", ", ".join(budgets)))
        rows.append(("prompts", f"stay in {_where_prompts_stay(gateway)}, up to {max_age} after their last use"))

    rows.append(("figures", f"http://{host}:{port}/cache"))
    rows.append(("tenants", ", ".join(settings.tenants) or "open mode: each API key is a tenant"))
    lines = [f"  {label:<8} {text}" for label, text in rows]
    return "\n".join([f"preheat is serving at http://{host}:{port}/v1", *lines])


def _where_prompts_stay(gateway: Gateway) -> str:
    cache = gateway.cache
    if disk := cache.prefixes.usage().get("disk"):
        place = str(gateway.settings.cache_dir)
        if not disk.details["writable"]:
            place += " (read-only for now)"
    else:
        place = "memory" if cache.is_shared else "memory only"
    if cache.is_shared:
        place += " and in the shared cache"
        if not cache.is_shared_tier_up:
            place += " (down for now)"
    return place
