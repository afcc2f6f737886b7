"""`preheat warm` fills a running server's cache from files, so that the first user hits."""

import time

import click

from preheat.cli.client import Client, RequestFailed, with_client
from preheat.cli.saved_requests import APIS, Api, SavedRequest, Unreadable, read_requests
from preheat.cli.terminal import count_of, visible
from preheat.cli.warmer import Gaps, Usage, Warmer
from preheat.utils.units import parse_duration

_ADVICE_ON_ROOM = "Look at the tenant's cache_quota, and at the sizes of the tiers."


def _parse_seconds(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < 1:
        raise ValueError("it must be at least a second")
    return seconds


@click.command(epilog="It exits with 1 if any request could not be read, sent or kept. The others are still sent.")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--model", metavar="NAME", help="The model, in place of the one that a body names.")
@click.option("--api", type=click.Choice(APIS), help="The API to call. [default: recognized from each body]")
@click.option("--text", "is_text", is_flag=True, help="Take each file for a system prompt, even if it looks like JSON.")
@click.option("--ttl", type=_parse_seconds, metavar="TIME", help="Pin the prompts for this long. [default: 30m]")
@click.option(
    "--timeout", type=_parse_seconds, metavar="TIME", default="1h", show_default=True, help="The wait for each answer."
)
@with_client
def warm(
    client: Client,
    namespace: dict[str, str],
    files: tuple[str, ...],
    model: str | None,
    api: Api | None,
    is_text: bool,
    ttl: float | None,
    timeout: float,
) -> None:
    """Fill a running server's cache, so that the first user hits.

    A FILE holds saved request bodies, as JSON or JSON Lines, or else the text of a system prompt. The FILE - is
    standard input. Use the key that your application uses, since tenants share nothing.
    """
    entries = [entry for path in files for entry in read_requests(path, api, is_text=is_text)]
    requests = [entry for entry in entries if isinstance(entry, SavedRequest)]
    for entry in entries:
        if isinstance(entry, Unreadable):
            _warn(entry.label, entry.reason)
    if not requests:
        raise SystemExit(1)

    client.get("/v1/models")  # a wrong address or key is then reported once, and without the long wait for a prompt
    warmer = Warmer(client, namespace | ({"model": model} if model else {}), ttl, timeout)
    warmed = []
    for number, request in enumerate(requests, start=1):
        click.echo(f"[{number}/{len(requests)}] {visible(request.label)}: ", nl=False)
        if _warm_and_report(warmer, request):
            warmed.append(request)
    kept = [request for request in warmed if request is requests[-1] or _is_still_kept(warmer, request)]
    if len(entries) > 1:
        click.echo(f"Warmed {len(kept):,} of {count_of(len(entries), 'request')}.")
    if len(kept) < len(entries):
        raise SystemExit(1)


def _warm_and_report(warmer: Warmer, request: SavedRequest) -> bool:
    """Ends the request's line of progress with its outcome, and says whether that was a success."""
    began = time.monotonic()
    try:
        usage = warmer.warm(request)
        gaps = warmer.gaps(request)
    except click.ClickException as error:
        click.echo("failed")
        if not isinstance(error, RequestFailed):
            raise
        _warn(request.label, error.message + (" Choose one with --model." if error.param == "model" else ""))
        return False
    click.echo(f"{_describe(usage, gaps)}, in {time.monotonic() - began:.1f} s")
    if request.note:
        _warn(request.label, request.note)
    if gaps and gaps.unkept_tokens:
        _warn(request.label, f"The server did not keep all of it. {_ADVICE_ON_ROOM}")
        return False
    return True


def _is_still_kept(warmer: Warmer, request: SavedRequest) -> bool:
    """Checks a prompt again, since the files may hold more than the cache does."""
    gaps = warmer.gaps(request)
    if gaps and gaps.unkept_tokens:
        _warn(request.label, f"Later prompts pushed out {count_of(gaps.unkept_tokens, 'token')}. {_ADVICE_ON_ROOM}")
        return False
    return True


def _describe(usage: Usage, gaps: Gaps | None) -> str:
    if usage.prompt_tokens is None:
        return "sent, and the server gave no counts"
    tokens = count_of(usage.prompt_tokens, "token")
    if gaps is None:
        outcome = f"{tokens} sent"
    elif missing := gaps.unkept_tokens + gaps.excluded_tokens:
        outcome = f"{usage.prompt_tokens - missing:,} of {tokens} cached"
    else:
        outcome = f"{tokens} cached"
    return outcome if usage.hit_tokens is None else f"{outcome} ({usage.hit_tokens:,} hit already)"


def _warn(label: str, message: str) -> None:
    click.echo(visible(f"{label}: {message}"), err=True)
