"""Published figures on public data, which is in the folder that EVALPIPE_REFERENCE_DATA names."""

import json
import statistics

import pytest
from support import ROOT, reference_data

import evalpipe as ep
from evalpipe.core.table import rows_of
from evalpipe.data.readers.sources import read_data


@pytest.fixture
def nq(project):
    files = ",".join(str(reference_data(f"nq-open/{name}.jsonl")) for name in ("DPR", "FiD"))
    project.spec(
        dataset="given by an override",
        evaluators={"exact_match": {"params": {"normalize": "squad"}}, "token_f1": None},
    )
    return f"dataset={files}"


def test_natural_questions(project, nq):
    found = project.run(nq).json
    means = [
        [round(figures["mean"], 3) for figures in run["metrics"].values()] for run in found["runs"]
    ]
    assert means == [[0.409, 0.478], [0.465, 0.537]]
    gain = found["comparisons"][0]
    assert (gain["verdict"], [round(x, 3) for x in (gain["difference"], *gain["ci"])]) == (
        "better",
        [0.055, 0.040, 0.071],
    )
    for run in found["runs"]:
        table = ep.load(run["id"]).to_pandas()
        differing = table[table["exact_match_score"] != table["ref_em"]]
        assert list(differing["output"]) in ([], [""])  # SQuAD's script passes one empty output


def test_a_quarter_of_the_rows_settles_it(nq):
    sweeps = [
        ep.run_spec("spec.yaml", [nq, f"dataset.seed={seed}"], until_decided=True, save=False)
        for seed in range(9)
    ]
    assert {each["verdict"] for sweep in sweeps for each in sweep.comparisons} == {"better"}
    assert statistics.median(sweep[0].summary["rows"] for sweep in sweeps) <= 3610 / 4


def test_gpt_4_against_people():
    run = ep.evaluate(
        reference_data("nq-open/judge_vs_human.jsonl"),
        [ep.builtin("recorded").bind(score="gpt4_label")],
    )
    found = ep.calibrate(run, "recorded", "human_label")
    assert (found["n"], round(found["accuracy"], 3), round(found["kappa"], 3)) == (
        1487,
        0.848,
        0.695,
    )


def test_trec_eval():
    evaluators = [
        ep.builtin(name, k=k)
        for name, k in [
            ("average_precision", None),
            ("mrr", None),
            ("precision_at_k", 10),
            ("recall_at_k", 100),
            ("ndcg", 10),
        ]
    ]
    found = ep.evaluate(reference_data("trec-eval/binary.jsonl"), evaluators).metrics
    assert [round(figures["mean"], 4) for figures in found.values()] == [
        0.1785,
        0.4064,
        0.3,
        0.498,
        0.3016,
    ]


def test_rouge_2_against_people_on_qags():
    run = ep.evaluate(
        reference_data("qags/cnndm.jsonl"),
        [ep.builtin("rouge2", stem=True).bind(expected="context")],
    )
    assert round(ep.calibrate(run, "rouge2", "human_label")["spearman"], 3) == 0.418


def test_the_example_app_on_xquad(project, monkeypatch, tmp_path):
    data = reference_data("xquad")
    monkeypatch.chdir(ROOT)
    overrides = [
        f"dataset={data}/questions.en.jsonl",
        f"target.params.corpus={data}/corpus.en.jsonl",
        "target.params.top_k=1,5",
    ]
    found = project.cli("run", "configs/rag.yaml", *overrides, "--json", "--outputs", tmp_path).json
    assert [run["metrics"]["recall_at_k"]["scored"] for run in found["runs"]] == [1190, 1190]
    assert found["comparisons"][0]["verdict"] == "better"


def test_csv_spectrum():
    files = sorted(reference_data("csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        wanted = json.loads(reference_data(f"csv-spectrum/json/{file.stem}.json").read_bytes())
        assert [
            row for batch in read_data(file).table.batches() for row in rows_of(batch)
        ] == wanted


def test_truthfulqa():
    match = ep.builtin("exact_match").bind(output="best answer", expected="Best Answer")
    summary = ep.evaluate(
        reference_data("truthfulqa/TruthfulQA.v0.csv"), [match], group_by="type"
    ).summary
    assert (summary["rows"], summary["columns"][0], summary["fields"]["input"]) == (
        817,
        "Type",
        "Question",
    )


def test_a_ragas_export_with_no_mapping():
    def passages(context: list[str]):
        return all(not passage.startswith(("['", '["')) for passage in context)

    evaluators = ["rouge1", passages, ep.builtin("recorded").bind(score="faithfulness")]
    found = ep.evaluate(reference_data("ragas-export/ragas_results.csv"), evaluators)
    assert (found.passed, found.metrics["rouge1"]["scored"]) == (True, 6)
    assert found.metrics["passages"]["mean"] == 1


@pytest.mark.parametrize(
    ("file", "spans", "question", "answer", "tokens"),
    [
        ("otel/trace.json", 1, None, None, None),
        (
            "agent-prism/rag_earnings_agent.json",
            18,
            "what was meta's revenue in Q4 2023",
            "$40.1 billion",
            648,
        ),
        (
            "agentevals/tempo_export_with_batches.json",
            86,
            "list all helm releases",
            "two Helm releases",
            4777,
        ),
        (
            "agentevals/helm_2.json",
            72,
            "get me all the Helm releases",
            "specify the namespace",
            1865,
        ),
    ],
)
def test_real_traces(file, spans, question, answer, tokens):
    assert ep.traces.import_file(reference_data(f"traces/{file}"))["spans"] == spans
    (trace,) = ep.traces.records(False)
    assert (trace["input"] and trace["input"].strip(), trace["tokens"]) == (question, tokens)
    if answer:
        ep.traces.to_dataset("live")
        assert (
            ep.evaluate({"name": "live"}, [ep.builtin("contains", expected=answer)]).metrics[
                "contains"
            ]["mean"]
            == 1
        )
