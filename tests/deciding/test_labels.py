"""Labels by way of a sheet, and calibration against label sets."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT, reference_data

import evalpipe as ep
from evalpipe.results.labels.store import LabelSet

ROWS = [
    {"id": f"r{n}", "input": f"q{n}", "output": f"=answer {n} in many more words"}
    for n in range(200)
]


def truth(output):
    return int(output.split()[1]) % 2 == 0


def lenient(output):
    is_right = truth(output) or int(output.split()[1]) % 3 == 0
    return (is_right, "correct" if is_right else "incorrect")


def judged(rows=ROWS, **settings):
    return ep.evaluate(rows, [lenient, truth], **settings)


def fill(path, words=("Bad", "good")):
    sheet = pd.read_excel(path) if path.endswith("xlsx") else pd.read_csv(path)
    sheet["label"] = [words[truth(output)] for output in sheet["output"]]
    if path.endswith("xlsx"):
        as_typed = {"options": {"strings_to_formulas": False}}
        sheet.to_excel(path, index=False, engine="xlsxwriter", engine_kwargs=as_typed)
    else:
        sheet.to_csv(path, index=False, sep=";")
    return sheet


@pytest.mark.parametrize("file", ["sheet.csv", "sheet.xlsx"])
def test_a_sheet_is_sampled_filled_imported_and_used(project, file):
    run = judged()
    project.cli("labels", "sample", run.id, file, "--rows", 60)
    assert list(fill(file)) == ["row_id", "input", "output", "label", "note"]
    assert "there already" in project.cli("labels", "sample", run.id, file, code=2).err
    words = ["--map", "good=correct,bad=incorrect"]
    assert (
        project.cli("labels", "import", run.id, file, "--name", "team", *words, "--json").json[
            "imported"
        ]
        == 60
    )
    found = project.cli(
        "calibrate", run.id, "lenient", "--labels", "team", "--against", "truth", "--json"
    ).json
    assert found["corrected"]["mean"] == pytest.approx(0.5, abs=0.25)  # the sample is random
    assert found["corrected"]["labelled"] == 60
    against = found["against"]
    wrong = round(60 * (1 - found["accuracy"]))
    assert (against["verdict"], against["difference"]) == (
        "worse" if wrong >= 6 else "inconclusive",
        pytest.approx(found["accuracy"] - 1),
    )
    assert project.cli("labels", "list", "--json").json["sets"][0]["labels"] == 60
    project.cli("labels", "export", "team", "out.jsonl")
    assert "there already" in project.cli("labels", "export", "team", "out.jsonl", code=2).err
    assert {"who", "when", "input", "output", "label"} <= json.loads(
        Path("out.jsonl").read_text().splitlines()[0]
    ).keys()


def test_a_label_follows_its_input_and_output_but_only_a_random_sample_corrects(project):
    run = judged()
    project.cli("labels", "sample", run.id, "sheet.csv")
    labelled = set(fill("sheet.csv", ("no", "TRUE"))["row_id"])
    project.cli("labels", "import", run.id, "sheet.csv", "--name", "team")
    changed = [row | {"output": row["output"] + "!" * (n < 20)} for n, row in enumerate(ROWS)]
    later = ep.evaluate(
        [row | {"id": f"new {row['id']}"} for row in reversed(changed)], {"lenient": truth}
    )
    found = ep.calibrate(later, "lenient", "team", against=run.id)
    assert found["n"] == found["against"]["n"] == len(labelled - {f"r{n}" for n in range(20)})
    assert (found["accuracy"], "corrected" in found, found["against"]["difference"] > 0) == (
        1,
        False,
        True,
    )
    before = ep.calibrate(run, "lenient", "team")["corrected"]
    project.write("worst.jsonl", [{"row_id": f"r{n}", "label": 0} for n in range(1, 200, 2)])
    project.cli("labels", "import", run.id, "worst.jsonl", "--name", "team")
    project.cli("labels", "import", run.id, "worst.jsonl", "--name", "worst")
    assert ep.calibrate(run, "lenient", "team")["corrected"] == before
    assert "corrected" not in ep.calibrate(run, "lenient", "worst")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("r999,yes,", 'has no row "r999"'),
        ("r2,corect,", 'Did you mean "correct"'),
        ("r1,no,", 'has the label "yes" at sheet.csv:2'),
        ("r2,no,=answer 2 of another run", "from another run"),
    ],
)
def test_a_wrong_line_is_named_and_nothing_is_imported(project, line, said):
    project.write("sheet.csv", f"row_id,label,output\nr1,yes,{ROWS[1]['output']}\nr5,,\n{line}\n")
    told = project.cli("labels", "import", judged().id, "sheet.csv", "--name", "team", code=2).err
    assert "sheet.csv:4: " in told and said in told
    assert not Path("outputs/labels").exists()


def test_a_label_is_of_one_trial(project):
    run = ep.evaluate(ROWS[:2], [lenient], lambda input, trial: f"answer {trial}", n_trials=2)
    project.write("sheet.csv", "row_id,trial,label\nr0,0,correct\nr0,1,correct\nr1,1,incorrect\n")
    project.cli("labels", "import", run.id, "sheet.csv", "--name", "team")
    found = ep.calibrate(run, "lenient", "team")
    assert (found["n"], [(row["row_id"], row["trial"]) for row in found["disagreements"]]) == (
        3,
        [("r0", 1)],
    )


def test_labels_from_a_series_or_a_dict():
    run, labels = judged(), pd.Series({row["id"]: truth(row["output"]) for row in ROWS[:50]})
    assert ep.calibrate(run, "truth", labels)["accuracy"] == 1
    assert (
        ep.calibrate(run, "lenient", {"r0": "Fine", "r1": None}, mapping={"fine": "correct"})["n"]
        == 1
    )
    with pytest.raises(ep.UsageError, match='row id "0"'):
        ep.calibrate(run, "truth", labels.reset_index(drop=True))


def test_scores_on_a_scale_are_compared_by_rank():
    rows = {
        "human": [n % 5 for n in range(80)],
        "near": [n % 5 + n % 2 for n in range(80)],
        "far": [n % 7 for n in range(80)],
    }
    run = ep.evaluate(
        rows, {name: {"use": "recorded", "inputs": {"score": name}} for name in ("near", "far")}
    )
    found = ep.calibrate(run, "near", "human", against="far")
    assert (found["against"]["verdict"], found["against"]["own"]) == (
        "better",
        pytest.approx(found["spearman"]),
    )


def test_gpt_4_against_exact_match_from_imported_labels(project):
    path = reference_data("nq-open/judge_vs_human.jsonl")
    each = {
        "gpt4": {"use": "recorded", "inputs": {"score": "gpt4_label"}},
        "em": {"use": "exact_match", "params": {"normalize": "squad"}},
    }
    run = ep.evaluate(path, each)
    rows = map(json.loads, path.read_text().splitlines())
    project.write(
        "people.jsonl", [{"row_id": row["id"], "label": row["human_label"]} for row in rows]
    )
    project.cli("labels", "import", run.id, "people.jsonl", "--name", "people")
    found = ep.calibrate(run, "gpt4", "people", against="em")
    assert (found["n"], round(found["accuracy"], 3), round(found["kappa"], 3)) == (
        1487,
        0.848,
        0.695,
    )
    assert found["against"]["verdict"] == "better"


def test_labels_in_format_1_always_open():
    shutil.copytree(ROOT / "tests/data/labels_1", "outputs")
    assert [(label.who, label.label, label.note) for label in LabelSet("team", None).labels()] == [
        ("a", "incorrect", "off")
    ]
    assert ep.calibrate(judged(), "lenient", "team")["disagreements"][0]["row_id"] == "r0"


def test_a_sweep_and_its_comparisons_are_tables(project):
    project.spec(dataset=ROWS[:3], evaluators={"contains": {"params": {"expected": "1"}}})
    sweep = ep.run_spec("spec.yaml", ["evaluators.contains.params.expected=1,<b>"], note="a try")
    assert list(sweep.to_pandas()["run"]) == ["expected=1"] * 3 + ["expected=<b>"] * 3
    assert "<td>expected=&lt;b&gt;</td>" in ep.compare(*sweep)._repr_html_() in sweep._repr_html_()
    assert "a try" in project.cli("runs", "list", env={"COLUMNS": "200"}).out


@pytest.mark.parametrize("is_worst_first", [True, False])
def test_a_column_that_labels_only_the_worst_rows_gives_no_corrected_mean(is_worst_first):
    rows = [{"input": n, "score": n % 2} for n in range(200)]
    for row in rows[::2][:30] if is_worst_first else rows[:30]:
        row["human"] = row["score"]
    found = ep.calibrate(ep.evaluate(rows, ["recorded"]), "recorded", "human")
    assert ("corrected" in found) != is_worst_first
