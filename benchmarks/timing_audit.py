"""Can first-token times tell that a prefix has been sent? Within a tenant they should, and across tenants never."""

import argparse
import random
from math import comb
from statistics import median

from benchmarks.client import Prompts, timed
from tests.support.server import Server, bearer

FOUND, NOTHING = 1e-8, 0.01  # p-values


def chance_of_being_faster(hits: list[float], misses: list[float]) -> float:
    """The exact p-value of a one-sided Kolmogorov-Smirnov test, for two samples of one size."""
    lead = most = 0
    for _, step in sorted([(time, 1) for time in hits] + [(time, -1) for time in misses]):
        most = max(most, lead := lead + step)
    return comb(2 * len(hits), len(hits) - most) / comb(2 * len(hits), len(hits))


def audit(server: Server, prompts: Prompts, sender: str, trials: int, length: int) -> tuple[list[float], list[float]]:
    """In each trial `sender` sends a prompt. The prober then times one with its prefix, or with a new one."""
    kinds = [True, False] * trials
    random.Random(0).shuffle(kinds)
    times: dict[bool, list[float]] = {True: [], False: []}
    for is_hit in kinds:
        (sent, same), [other] = prompts.branches(length - 16, 16, 2), prompts.branches(length - 16, 16, 1)
        server.http.headers.update(bearer(sender))
        timed(server.http, sent)
        server.http.headers.update(bearer("prober"))
        times[is_hit].append(timed(server.http, same if is_hit else other).first_token)
    return times[True], times[False]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `preheat serve`.")
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=250, help="of each kind")
    parser.add_argument("--length", type=int, default=512, help="of a prompt")
    arguments, more = parser.parse_known_args()

    prompts, chances = Prompts(arguments.model), []
    with Server(arguments.model, *more) as server:
        for name, sender in (("within a tenant", "prober"), ("across tenants", "other")):
            hits, misses = audit(server, prompts, sender, arguments.trials, arguments.length)
            chances.append(chance_of_being_faster(hits, misses))
            medians = f"{median(hits) * 1000:.1f} ms against {median(misses) * 1000:.1f} ms"
            print(f"{name}: {medians}, p = {chances[-1]:.2g}", flush=True)
    if not (chances[0] < FOUND and chances[1] > NOTHING):
        raise SystemExit("The audit has failed.")


if __name__ == "__main__":
    main()
