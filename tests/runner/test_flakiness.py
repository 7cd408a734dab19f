"""How often the reruns of a known-flaky test come to the wrong verdict, summed over every sequence of them."""

import collections

import pytest

from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.results.outcome import Outcome


def chance_of_excuse(allowed_rate, true_rate):
    excused, unsettled = 0.0, {(0, 0): 1.0}
    while unsettled:
        following = collections.defaultdict(float)
        for (failures, passes), chance in unsettled.items():
            reruns = FlakyReruns(allowed_rate, [Outcome.FAILED] * failures + [Outcome.PASSED] * passes)
            if reruns.is_settled:
                excused += chance * reruns.is_excused
            else:
                following[failures + 1, passes] += chance * true_rate
                following[failures, passes + 1] += chance * (1 - true_rate)
        unsettled = following
    return excused


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.25, 0.5, 0.9])
def test_a_test_within_its_rate_is_excused_99_times_in_100(rate):
    assert chance_of_excuse(rate, rate) >= 0.99
    assert chance_of_excuse(rate, 1.0) == 0


def test_a_test_that_fails_nine_runs_of_ten_is_almost_never_excused():
    assert chance_of_excuse(0.5, 0.9) < 0.002


def test_reruns_that_were_cut_short_excuse_only_a_rate_within_the_rules():
    assert FlakyReruns(0.5, [Outcome.FAILED, Outcome.PASSED]).is_excused
    assert not FlakyReruns(0.5, [Outcome.FAILED, Outcome.FAILED, Outcome.PASSED]).is_excused
    assert not FlakyReruns(0.5, []).is_excused
