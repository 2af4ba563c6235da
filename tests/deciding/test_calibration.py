import random

import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

import evalpipe as ep

rng = random.Random(0)
PEOPLE = [rng.random() < 0.6 for _ in range(200)]
JUDGE = [person or rng.random() < 0.4 for person in PEOPLE]


def judged(cells):
    def judge(said):
        return (said, "good" if said else "bad", "because")

    return ep.evaluate({"said": JUDGE, "human": cells}, [judge])


@pytest.mark.parametrize(
    "spelling", [(0, 1), ("0", "1"), ("FALSE", "TRUE"), ("Bad", "good "), ("no", "yes")]
)
def test_agreement_on_labels(spelling):
    found = ep.calibrate(judged([spelling[person] for person in PEOPLE]), "judge", "human")
    wrong = sum(person != judge for person, judge in zip(PEOPLE, JUDGE, strict=True))
    assert (found["n"], found["accuracy"]) == (200, pytest.approx(1 - wrong / 200))
    assert found["kappa"] == pytest.approx(cohen_kappa_score(PEOPLE, JUDGE))
    assert [list(row.values()) for row in found["confusion"].values()] == [
        [200 - sum(JUDGE), wrong],
        [0, sum(PEOPLE)],
    ]
    assert [row["explanation"] for row in found["disagreements"]] == ["because"] * wrong
    assert "corrected" not in found


def test_agreement_on_scores():
    people = [rng.randint(1, 5) for _ in range(50)]
    scores = [person + rng.random() * 3 for person in people]
    found = ep.calibrate(
        ep.evaluate({"score": scores, "human": people}, ["recorded"]), "recorded", "human"
    )
    assert found["spearman"] == pytest.approx(stats.spearmanr(people, scores)[0])
    assert found["pearson"] == pytest.approx(stats.pearsonr(people, scores)[0])
    assert "accuracy" not in found


def test_some_labels_correct_a_lenient_judge(project):
    run = judged([int(person) if n < 80 else "" for n, person in enumerate(PEOPLE)])
    found = project.cli("calibrate", run.id, "judge", "--labels", "human", "--json").json
    assert found["n"] == 80
    assert (
        abs(found["corrected"]["mean"] - sum(PEOPLE) / 200)
        < 0.05
        < found["judge_mean"] - sum(PEOPLE) / 200
    )
    assert "corrected mean" in project.cli("calibrate", run.id, "judge", "--labels", "human").out


@pytest.mark.parametrize(
    ("cell", "column", "said"),
    [("", "human", "No row has both"), ("fine", "human", "but the labels"), (1, "humn", '"human"')],
)
def test_labels_that_cannot_be_used(cell, column, said):
    with pytest.raises(ep.UsageError, match=said):
        ep.calibrate(judged([cell] * 200), "judge", column)
