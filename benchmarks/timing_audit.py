"""Audits the cache for a timing side channel: does the time to a first token show that a prefix was sent before?

Within a tenant it should, which proves that the audit can detect a hit. Across tenants it must not.
"""

import argparse
import random
from math import comb
from statistics import median

from benchmarks.client import Prompts, timed
from tests.support.server import Server, bearer

PROBER = "prober"  # the API key of the tenant that measures the times
QUESTION_TOKENS = 16  # the end of a prompt, which follows the prefix
DETECTED_BELOW = 1e-8  # a p-value under this counts as detecting the prefix
UNDETECTED_ABOVE = 0.01  # a p-value over this counts as no evidence of it


def chance_of_being_faster(hits: list[float], misses: list[float]) -> float:
    """Returns the chance that `hits` would look this much faster than `misses` if both had one distribution.

    This is the exact p-value of a one-sided Kolmogorov-Smirnov test, for two samples of the same size.
    """
    # The statistic is the furthest that the count of hits gets ahead of the count of misses, from the fastest time up.
    steps = [(seconds, 1) for seconds in hits] + [(seconds, -1) for seconds in misses]
    lead = 0
    largest_lead = 0
    for _, step in sorted(steps):
        lead += step
        largest_lead = max(largest_lead, lead)
    size = len(hits)
    return comb(2 * size, size - largest_lead) / comb(2 * size, size)


def audit(server: Server, prompts: Prompts, sender: str, trials: int, length: int) -> tuple[list[float], list[float]]:
    """Returns the prober's times to a first token for prefixes that `sender` has just sent, and for new prefixes.

    In each trial `sender` sends a prompt, and the prober then times one of the two kinds. Their order is shuffled.
    """
    kinds = [True, False] * trials
    random.Random(0).shuffle(kinds)
    hits = []
    misses = []
    for probes_sent_prefix in kinds:
        sent, same_prefix = prompts.branches(length - QUESTION_TOKENS, QUESTION_TOKENS, 2)
        [new_prefix] = prompts.branches(length - QUESTION_TOKENS, QUESTION_TOKENS, 1)
        server.http.headers.update(bearer(sender))
        timed(server.http, sent)
        server.http.headers.update(bearer(PROBER))
        if probes_sent_prefix:
            hits.append(timed(server.http, same_prefix).first_token)
        else:
            misses.append(timed(server.http, new_prefix).first_token)
    return hits, misses


def report(title: str, hits: list[float], misses: list[float]) -> float:
    """Prints an audit's median times and its p-value, and returns the p-value."""
    p_value = chance_of_being_faster(hits, misses)
    medians = f"{median(hits) * 1000:.1f} ms against {median(misses) * 1000:.1f} ms"
    print(f"{title}: {medians}, p = {p_value:.2g}", flush=True)
    return p_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `preheat serve`.")
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=250, help="trials with a sent prefix, and as many with a new one")
    parser.add_argument("--length", type=int, default=512, help="tokens in a prompt")
    arguments, server_flags = parser.parse_known_args()

    prompts = Prompts(arguments.model)
    with Server(arguments.model, *server_flags) as server:
        within = report("within a tenant", *audit(server, prompts, PROBER, arguments.trials, arguments.length))
        across = report("across tenants", *audit(server, prompts, "other", arguments.trials, arguments.length))
    if not (within < DETECTED_BELOW and across > UNDETECTED_ABOVE):
        raise SystemExit("The audit has failed.")


if __name__ == "__main__":
    main()
