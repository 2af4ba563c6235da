"""Which labels a calibration uses, what they mean, and what it says of those that it leaves out."""

import pandas as pd
import pytest

import evalpipe as ep
from evalpipe.results.labels.pairs import new_labels
from evalpipe.results.labels.sampling import note_drawn, random_order
from evalpipe.results.labels.store import LabelSet

ROWS = [{"id": f"r{n}", "input": f"q{n}", "output": str(n)} for n in range(60)]


def judge(output):
    is_right = int(output) % 2 == 0
    return (is_right, "correct" if is_right else "incorrect")


def plain(output):
    return int(output) % 2 == 0


def label(run, samples, words, who):
    """As the judge would, in these words for wrong and right."""
    texts = [words[plain(sample // run.n_trials)] for sample in samples]
    LabelSet("team", None).add(new_labels(run, list(samples), texts), who)


def drawn(run, rows):
    note_drawn(run, rows, None)
    return random_order(run)[:rows].tolist()


def notes(run, metric="judge"):
    return " ".join(ep.calibrate(run, metric, "team")["notes"])


@pytest.mark.parametrize(
    ("words", "mapping"),
    [(("no", "yes"), None), (("0", "1.0"), None), (("bad", "ok"), {"bad": 0, "ok": "correct"})],
)
def test_people_who_agree_in_other_words_are_not_split(words, mapping):
    run = ep.evaluate(ROWS, [judge])
    label(run, range(20), ("incorrect", "correct"), "ann")
    label(run, range(20), words, "bob")
    found = ep.calibrate(run, "judge", "team", mapping=mapping)
    assert (found["n"], found["accuracy"]) == (20, 1)


def test_splits_are_counted_in_rows_and_named_if_there_is_nothing_else():
    run = ep.evaluate(ROWS, [judge], lambda input: input[1:], n_trials=3)
    label(run, range(0, 12, 3), ("no", "yes"), "ann")
    label(run, range(0, 12, 3), ("yes", "no"), "bob")
    with pytest.raises(ep.UsageError, match=r"evenly split on every row .*\(4 in all\)"):
        ep.calibrate(run, "judge", "team")
    label(run, [30], ("no", "yes"), "ann")
    assert "evenly split: 4 " in notes(run)


def test_labels_that_are_not_used_are_counted():
    label(ep.evaluate(ROWS, [judge]), range(20), ("no", "yes"), "ann")
    changed = [row | {"output": "100"} for row in ROWS[:9]] + ROWS[9:]
    later = ep.evaluate(changed, {"judge": lambda output: 1 // (output not in ("10", "11"))})
    assert "9 labels are of outputs that this run does not have" in notes(later)
    assert "2 labelled rows have no score" in notes(later)


def test_the_note_says_why_there_is_no_corrected_mean():
    run = ep.evaluate(ROWS, [judge])
    samples = drawn(run, 10)
    label(run, samples[:3], ("no", "yes"), "ann")
    assert "at least 5 labelled rows from a random sample, and has 3" in notes(run)
    label(run, samples, ("no", "yes"), "ann")
    label(run, samples[:7], ("yes", "no"), "bob")
    assert "and has 3. People are evenly split on 7 more" in notes(run)


def test_a_random_sample_serves_every_run_with_the_same_outputs(project):
    run = ep.evaluate(ROWS, [judge], lambda input: input[1:], n_trials=2)
    label(run, drawn(run, 20), ("no", "yes"), "ann")
    project.spec(dataset={"run": run.id}, evaluators={"contains": {"params": {"expected": "1"}}})
    rescored = ep.run_spec("spec.yaml")[0]
    assert ep.calibrate(rescored, "contains", "team")["corrected"]["labelled"] == 20
    other = ep.evaluate(ROWS, [judge], lambda input: input[1:].replace("59", "58"), n_trials=2)
    assert "corrected" not in ep.calibrate(other, "judge", "team")


def test_against_takes_a_run_and_a_rows_label_has_no_trial():
    def answer(input, trial):
        return str(2 * int(input[1:]) + (trial == 0))

    base, run = (ep.evaluate(ROWS, [plain], answer, n_trials=3) for _ in range(2))
    found = ep.calibrate(run, "plain", {"r0": "no", "r1": "yes"}, against=base)
    assert found["against"]["run"] == base.id
    (row,) = found["disagreements"]
    assert "trial" not in row
    assert row["score"] == pytest.approx(2 / 3)
    assert "each label was compared with the row's mean over its 3 trials" in found["notes"]


def test_labels_on_another_scale_get_only_a_rank_correlation(project):
    run = ep.evaluate(ROWS, [judge])
    label(run, drawn(run, 20), ("1", "5"), "ann")
    found = ep.calibrate(run, "judge", "team")
    assert found["spearman"] == pytest.approx(1)
    assert not {"corrected", "judge_mean", "pearson"} & found.keys()
    said = project.cli("calibrate", run.id, "judge", "--labels", "team")
    assert "disagree" not in said.out
    assert 'from 1 to 5 and "judge" from 0 to 1' in said.err and "--map" in said.err
    assert ep.calibrate(run, "judge", "team", mapping={"1": 0, "5": 1})["accuracy"] == 1


def test_the_confusion_table_is_headed_with_words():
    run = ep.evaluate(ROWS, [judge, plain])
    labels = pd.Series({"r0": "yes", "r1": "no"})
    assert list(ep.calibrate(run, "plain", labels)["confusion"]) == ["no", "yes"]
    assert list(ep.calibrate(run, "judge", labels)["confusion"]) == ["correct", "incorrect"]
