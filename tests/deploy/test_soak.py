"""Runs the soak benchmark briefly, and tests the statistic that the timing audit rests on."""

import pytest

from benchmarks.soak import problems, soak
from benchmarks.timing_audit import chance_of_being_faster
from tests.support.models import tiny


@pytest.mark.slow
def test_a_short_soak_gives_no_error_wrong_answer_or_leak(valkey_server):
    report = soak(tiny("qwen3"), valkey_server, seconds=15, seed=1)
    assert not problems(report), report


def test_the_timing_audits_p_value_is_one_sided_and_exact():
    assert chance_of_being_faster([1, 2, 3], [4, 5, 6]) == 1 / 20
    assert chance_of_being_faster([1, 3, 5], [2, 4, 6]) == 15 / 20
    assert chance_of_being_faster([4, 5, 6], [1, 2, 3]) == 1
