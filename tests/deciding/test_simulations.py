"""Seeded simulations of the statistics' levels. EVALPIPE_SIMULATIONS sets how many of each."""

import os

import numpy as np
import pytest
from scipy import stats

import evalpipe as ep
from evalpipe.results.stats import agreement, intervals, paired, sequential

TIMES = int(os.environ.get("EVALPIPE_SIMULATIONS", "400"))
UNIT, POSITIVE, ANY = (0.0, 1.0), (0.0, np.inf), (-np.inf, np.inf)


def share(trial, times=TIMES):
    rng = np.random.default_rng(0)
    found = float(np.mean([trial(rng) for _ in range(times)]))
    print(f"{found:.3f}")
    return found


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def correlated_trials(rng, n):
    """Each row has its own chance, mostly near 0 or 1, and five trials."""
    return rng.binomial(5, rng.beta(0.3, 0.1, n)) / 5


SCORES = {
    **{
        f"pass rate {p}": (lambda rng, n, p=p: rng.binomial(1, p, n) * 1.0, p, UNIT)
        for p in (0.01, 0.05, 0.5, 0.9, 0.99)
    },
    "correlated trials": (correlated_trials, 0.75, UNIT),
    "skewed": (lambda rng, n: rng.beta(0.2, 3.8, n), 0.05, UNIT),
    "rare zeros": (lambda rng, n: rng.uniform(0.9, 1, n) * (rng.random(n) > 0.05), 0.9025, UNIT),
    "log-normal": (lambda rng, n: rng.lognormal(0, 1, n), np.exp(0.5), POSITIVE),
    "normal": (lambda rng, n: rng.normal(5, 2, n), 5, ANY),
}


@pytest.mark.parametrize("n", [20, 200])
@pytest.mark.parametrize("name", SCORES)
def test_the_interval_of_a_mean_covers(name, n):
    draw, truth, bounds = SCORES[name]
    assert share(lambda rng: holds(intervals.mean_interval(draw(rng, n), bounds), truth)) >= 0.93


@pytest.mark.parametrize(("passed", "n"), [(0, 20), (19, 20), (122, 200), (5000, 9000)])
def test_a_pass_rates_interval_is_clopper_and_pearsons(passed, n):
    found = intervals.mean_interval((np.arange(n) < passed) * 1.0, UNIT)
    assert found == pytest.approx(tuple(stats.binomtest(passed, n).proportion_ci()), abs=1e-5)


def test_trials_do_not_narrow_an_interval_as_rows_would():
    rows = [{"score": n % 2} for n in range(20)]
    once, often = (ep.evaluate(rows, ["recorded"], n_trials=n, save=False) for n in (1, 10))
    assert once.metrics["recorded"]["ci"] == often.metrics["recorded"]["ci"]


@pytest.mark.parametrize("n", [20, 200])
@pytest.mark.parametrize("q", [0.1, 0.5, 0.95])
def test_the_interval_of_a_quantile_covers(q, n):
    truth = stats.lognorm.ppf(q, 1)
    assert (
        share(
            lambda rng: holds(
                intervals.quantile_interval(rng.lognormal(0, 1, n), q, POSITIVE), truth
            )
        )
        >= 0.93
    )


def f1_rows(rng, n):
    """Per row: a true positive, and a mistake. F1 is 2 × 0.35 / (2 × 0.35 + 0.15)."""
    return np.eye(3)[rng.choice(3, n, p=[0.35, 0.15, 0.5])][:, :2]


def f1(sums):
    return 2 * sums[..., 0] / np.maximum(2 * sums[..., 0] + sums[..., 1], 1e-9)


@pytest.mark.parametrize("n", [20, 100])
def test_the_interval_of_a_dataset_metric_covers(n):
    assert (
        share(lambda rng: holds(intervals.corpus_interval(f1_rows(rng, n), f1, UNIT), 0.7 / 0.85))
        >= 0.93
    )


@pytest.mark.parametrize("n", [20, 200])
@pytest.mark.parametrize(
    "name", ["pass rate 0.5", "pass rate 0.9", "correlated trials", "skewed", "log-normal"]
)
def test_equal_systems_are_seldom_told_apart(name, n):
    draw = SCORES[name][0]
    assert (
        share(lambda rng: paired.mean_difference(draw(rng, n) - draw(rng, n), 1, 0.05).p < 0.05)
        <= 0.05 + 2 * (0.05 / TIMES) ** 0.5
    )


def sparse(rng, n, shift):
    return rng.normal(shift / 0.3**0.5, 1, n) * (rng.random(n) < 0.3)


# Changes with a given shift in units of their spread, their mean, and whether they are symmetric.
CHANGES = {
    "normal": (lambda rng, n, shift: rng.normal(shift, 1, n), 1, True),
    "heavy tails": (lambda rng, n, shift: rng.standard_t(3, n) / 3**0.5 + shift, 1, True),
    "30% change": (sparse, 0.3**0.5, True),
    "log-normal": (
        lambda rng, n, shift: (rng.lognormal(0, 1, n) - 1.6487) / 2.161 + shift,
        1,
        False,
    ),
}


@pytest.mark.parametrize("n", [30, 60, 200] if TIMES > 400 else [30])
@pytest.mark.parametrize("name", CHANGES)
def test_a_verdict_has_the_power_of_a_permutation_test(name, n):
    draw, scale, is_symmetric = CHANGES[name]
    shift, signs = 2.7 / n**0.5, np.random.default_rng(1).choice([-1.0, 1.0], (2000, n))

    def permutation(rng):
        changes = draw(rng, n, shift)
        return np.mean(np.abs(signs @ changes) >= abs(changes.sum()) - 1e-12) < 0.05

    def test(rng, shift):
        return paired.mean_difference(draw(rng, n, shift), 1, 0.05)

    assert share(lambda rng: test(rng, shift).p < 0.05) >= share(permutation) - 0.03
    slack = 3 * (0.05 / TIMES) ** 0.5  # of the simulation itself
    false_verdicts = share(lambda rng: test(rng, 0).p < 0.05)
    coverage = share(lambda rng: holds(test(rng, shift).ci, shift * scale))
    assert not is_symmetric or (false_verdicts <= 0.05 + slack and coverage >= 0.94 - slack)


@pytest.mark.parametrize("n", [20, 200])
def test_the_interval_of_a_difference_covers(n):
    def trial(rng):
        changes = rng.choice([-1.0, 0, 1], n, p=[0.02, 0.86, 0.12])
        return holds(paired.mean_difference(changes, 1, 0.05).ci, 0.1)

    assert share(trial) >= 0.93


@pytest.mark.parametrize("n", [20, 100])
def test_the_bootstraps_seldom_tell_equal_systems_apart(n):
    def quantile(rng):
        return (
            paired.quantile_difference(rng.lognormal(0, 1, n), rng.lognormal(0, 1, n), 0.9, 0.05).p
            < 0.05
        )

    def corpus(rng):
        return paired.corpus_difference((f1_rows(rng, n), f1_rows(rng, n)), (f1, f1), 0.05).p < 0.05

    assert share(quantile, TIMES // 2) <= 0.06
    assert share(corpus, TIMES // 2) <= 0.06


@pytest.mark.parametrize("name", ["pass rate 0.5", "pass rate 0.9", "skewed"])
def test_looking_again_and_again_seldom_tells_equal_systems_apart(name):
    draw = SCORES[name][0]

    def trial(rng):
        changes = draw(rng, 2000) - draw(rng, 2000)
        return any(
            sequential.p_value(changes[:n], (-1, 1), 0) < 0.05
            for n in np.geomspace(20, 2000, 45).astype(int)
        )

    assert share(trial) <= 0.06


@pytest.mark.parametrize("labelled", [30, 150])
def test_the_corrected_mean_covers_the_truth_under_a_lenient_judge(labelled):
    def trial(rng):
        people = (rng.random(1000) < 0.6) * 1.0
        judge = np.where(people, rng.random(1000) < 0.97, rng.random(1000) < 0.4) * 1.0
        return holds(
            agreement.corrected_mean(people[:labelled], judge[:labelled], judge[labelled:])[1], 0.6
        )

    assert share(trial) >= 0.93
