"""`preheat misses` prints why a running server's requests have missed the cache, and what would mend that."""

import json
import textwrap
from datetime import datetime
from urllib.parse import quote

import click

from preheat.cli.client import Client, Json, RequestFailed, with_client
from preheat.cli.terminal import count_of, print_table, visible

_LISTS = ("costliest", "recent")
_DEFAULT_LIMIT = 10
_ADVICE_WIDTH = 88


@click.command()
@click.argument("request_id", required=False)
@click.option("--model", metavar="NAME", help="List only this model's misses.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The most rows in each list. [default: {_DEFAULT_LIMIT}; all in JSON]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as /cache/misses gives it.")
@with_client
def misses(
    client: Client,
    namespace: dict[str, str],
    request_id: str | None,
    model: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Show a running server's costliest and latest misses, with their mends.

    With a REQUEST_ID, from a response's x-request-id header, show that request's miss. The text of a prompt is shown
    only for the key and the cache_salt that sent it.
    """
    if request_id is not None:
        miss = client.get(f"/cache/misses/{quote(request_id.strip(), safe='')}", namespace)
        if as_json:
            click.echo(json.dumps(miss, indent=2))
        else:
            _print_one(miss)
        return

    report = client.get("/cache/misses", namespace)
    if not all(name in report for name in _LISTS):
        raise RequestFailed("The answer has no lists of misses. Is --url the address of preheat?")
    for name in _LISTS:
        report[name] = [miss for miss in report[name] if model in (None, miss["model"])]
    if as_json:
        click.echo(json.dumps(report | {name: report[name][:limit] for name in _LISTS}, indent=2))
    elif report["costliest"] or report["recent"]:
        _print_costliest(report["costliest"], limit or _DEFAULT_LIMIT)
        _print_recent(report["recent"], limit or _DEFAULT_LIMIT)
    else:
        click.echo(f"No miss is on record for this key{f' and the model {visible(model)}' if model else ''}.")


def _print_one(miss: Json) -> None:
    lost, total = miss["lost_tokens"], miss["prompt_tokens"]
    if lost is None:
        cost = "an unknown number of tokens"
    else:
        cost = count_of(lost, "token") if total is None else f"{lost:,} of {count_of(total, 'token')}"
    _print_heading(f"{miss['request_id']} lost {cost}: {_cause(miss)}")
    _print_field("time", _time(miss))
    _print_details(miss)


def _print_costliest(groups: list[Json], limit: int) -> None:
    if not groups:
        return
    _print_heading(f"Costliest misses{_shown_of(limit, groups)}")
    for rank, group in enumerate(groups[:limit], start=1):
        # The sum is 0 where an upstream gives no counts.
        tokens = count_of(group["lost_tokens"], "token") if group["lost_tokens"] else "An unknown cost"
        click.echo()
        click.echo(visible(f"{rank}. {tokens} in {count_of(group['requests'], 'request')}: {_cause(group)}"))
        _print_field("latest", group["request_id"])
        _print_details(group)
    click.echo()


def _print_recent(recent: list[Json], limit: int) -> None:
    if not recent:
        return
    _print_heading(f"Recent misses{_shown_of(limit, recent)}")
    click.echo()
    rows = [("TIME", "REQUEST", "TENANT", "MODEL", "LOST", "CAUSE")]
    for miss in recent[:limit]:
        lost = "unknown" if miss["lost_tokens"] is None else f"{miss['lost_tokens']:,}"
        rows.append((_time(miss), miss["request_id"], miss["tenant"], miss["model"], lost, _cause(miss)))
    print_table(rows)


def _print_details(miss: Json) -> None:
    _print_field("tenant", miss["tenant"])
    _print_field("model", miss["model"])
    if quoted := miss.get("quote"):
        _print_quote("sent", quoted["before"], quoted["after"])
        if quoted.get("cached_after") is not None:
            _print_quote("cached", quoted["before"], quoted["cached_after"])
    elif miss["reason"] == "diverged":
        _print_field("text", "It is shown only for the --api-key and the --cache-salt that sent it.")
    for number, line in enumerate(textwrap.wrap(miss.get("advice") or "", _ADVICE_WIDTH)):
        _print_field("" if number else "advice", line)
    if miss.get("suggestion"):
        _print_field("config", miss["suggestion"])


def _print_quote(name: str, before: str, after: str) -> None:
    """Marks where the prompts part with `>>`, which can be seen without colour too."""
    click.echo(f"   {name:<8}{visible(before)}{click.style('>>' + visible(after), fg='red')}")


def _print_field(name: str, value: str) -> None:
    click.echo(f"   {name:<8}{visible(value)}")


def _print_heading(text: str) -> None:
    click.secho(visible(text), bold=True)


def _cause(miss: Json) -> str:
    """Writes the reason with its place, as in `diverged at messages[0].content, character 14`."""
    cause: str = miss["reason"]
    if miss.get("place"):
        cause += f" at {miss['place']}"
        if miss.get("character") is not None:
            cause += f", character {miss['character']}"
    return cause


def _time(miss: Json) -> str:
    return f"{datetime.fromtimestamp(miss['time']):%Y-%m-%d %H:%M:%S}"


def _shown_of(limit: int, rows: list[Json]) -> str:
    return f" ({limit} of {len(rows):,}; --limit shows more)" if len(rows) > limit else ""
