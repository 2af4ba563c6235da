"""Tables with no header, nested documents, compressed files, and cells that could be lost."""

import bz2
import csv
import gzip
import io
import json
import re
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, questions
from tables import read, sheet

import evalpipe as ep

PAIRS = [
    ["What is the capital of Norway?", "Oslo"],
    ["What is the capital of Italy?", "Rome"],
    ["Which city is Peru's capital?", "Lima"],
]


def as_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def refusal(path, **options):
    with pytest.raises(ep.UsageError) as raised:
        read(path, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    "rows",
    [
        PAIRS,
        [["1", "2"], ["3", "4"], ["5", "6"]],
        [["挪威的首都是哪里？", "奥斯陆"], ["意大利的首都是哪里？", "罗马"]],
        [["great", "positive"], ["awful", "negative"], ["fine", "positive"], ["ok", "positive"]],
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_first_line_of_data_is_no_header(project, rows, name):
    if name == "a.xlsx":
        sheet(name, rows)
    else:
        project.write(name, as_csv(rows, "\t" if name == "a.tsv" else ","))
    assert "columns: [input, expected]" in refusal(name)
    wanted = [{"input": asked, "expected": answer} for asked, answer in rows]
    assert read(name, columns=["input", "expected"]) == wanted
    assert len(read(name, header=True)) == len(rows) - 1


@pytest.mark.parametrize(
    "header",
    [["Frage", "Antwort"], ["0", "1"], ["What the customer asked?", "expected"], ["q", "2024"]],
)
def test_an_unusual_header_is_still_one(project, header):
    assert list(read(project.write("a.csv", as_csv([header, *PAIRS])))[0]) == header


def test_columns_are_refused_for_a_table_that_has_a_header_or_another_width(project):
    project.write("a.csv", as_csv([["question", "answer"], *PAIRS]))
    assert "this line is a header" in refusal("a.csv", columns=["input", "expected"])
    project.write("b.csv", as_csv(PAIRS))
    assert "b.csv:1" in refusal("b.csv", columns=["input", "expected", "topic"])


def test_a_title_above_a_table_with_no_header_is_left_out(project):
    project.write("a.csv", as_csv([["Capitals", ""], ["", ""], *PAIRS]))
    assert len(read("a.csv", columns=["input", "expected"])) == len(PAIRS)


def test_a_header_of_two_rows_is_named(project):
    rows = [["input", "scores", ""], ["", "human", "judge"], ["Why?", "1", "0"], ["How?", "0", "0"]]
    for path in (project.write("a.csv", as_csv(rows)), sheet("a.xlsx", rows)):
        assert "header takes two rows" in refusal(path)
        assert "input, human, judge" in refusal(path)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.xlsx", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_no_dataset(project, name):
    project.write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n")
    assert "git lfs pull" in refusal(name)


def test_a_sheets_error_values_are_named():
    book = openpyxl.Workbook()
    for row in [["input", "expected"], *PAIRS, ["Why?", "#N/A"], ["How?", "#REF!"]]:
        book.active.append(row)
    book.save("a.xlsx")
    assert "5: the cell B5 has the error value #N/A" in refusal("a.xlsx")


def test_a_formula_with_no_value_is_named():
    assert "B3 has a formula with no value" in refusal(
        sheet("a.xlsx", [["input", "expected"], PAIRS[0], ["Why?", "=B2"]])
    )


def test_a_cell_that_is_merged_down_fills_its_rows():
    book = openpyxl.Workbook()
    for row in [[], [None, "input", "expected"], *([None, *pair] for pair in PAIRS)]:
        book.active.append(row)
    book.active.merge_cells("C3:C4")
    book.save("a.xlsx")
    assert [row["expected"] for row in read("a.xlsx")] == ["Oslo", "Oslo", "Lima"]


def test_an_error_value_in_a_csv_file_is_text_and_is_named(project):
    project.write("a.csv", as_csv([["input", "expected"], ["Why?", "#N/A"]]))
    assert '"expected" has #N/A' in project.cli("datasets", "create", "d", "a.csv").err


def test_the_commands_advice_can_be_followed(project):
    project.write("a.csv", as_csv([[n, *pair] for n, pair in enumerate(PAIRS)]))
    advice = project.cli("datasets", "create", "d", "a.csv", code=2).err
    project.cli(
        "datasets", "create", "d", "a.csv", *re.search('(--columns) "(.*?)"', advice).groups()
    )
    project.cli("datasets", "export", "d", "d.xlsx")
    assert [[row["input"], row["expected"]] for row in read("d.xlsx")] == PAIRS


def test_advice_names_only_what_can_be_set_there(project):
    project.write("a.csv", as_csv(PAIRS))
    assert "set `header: true`" in refusal("a.csv")
    assert "set `--header`" in project.cli("datasets", "create", "d", "a.csv", code=2).err
    run = ep.evaluate([{"output": "1"}], ["json_valid"])
    said = project.cli("labels", "import", run.id, "a.csv", "--name", "team", code=2).err
    assert said.strip().endswith('not a header: it has "What is the capital of Norway?".')
    project.write("spec.yaml", "name: café".encode("cp1252"))
    assert project.run(code=2).err.strip().endswith("Save it as UTF-8.")


def test_a_cell_that_looks_like_advice_is_quoted_as_it_is(project):
    cell = "What does `header: true` do in columns: [a]?"
    project.write("a.csv", as_csv([[cell, "Little"], *PAIRS]))
    assert cell in project.cli("datasets", "create", "d", "a.csv", code=2).err


SPLITS = {"train": questions(3), "test": questions(2, 3)}


@pytest.mark.parametrize(
    "document",
    [
        SPLITS,
        [SPLITS],
        {"version": 1, "splits": SPLITS},
        {name: {"rows": rows} for name, rows in SPLITS.items()},
        {f"{name}.v1": rows for name, rows in SPLITS.items()},
    ],
)
def test_the_advice_names_each_list_of_rows(project, document):
    project.write("a.json", json.dumps(document))
    project.spec(dataset="a.json", evaluators=["exact_match"])
    paths = re.findall('records: "(.*?)"', project.run(code=2).err)
    assert [len(read("a.json", records=path)) for path in paths] == [3, 2]


def test_json_as_pandas_and_jq_write_it(project):
    rows = questions(2)
    assert read(project.write("a.json", pd.DataFrame(rows).to_json())) == rows
    assert read(project.write("b.json", "\n".join(json.dumps(r, indent=2) for r in rows))) == rows
    padded = Path("b.json").read_text().replace("\n", "  \n")
    assert read(project.write("padded.json", padded)) == rows
    assert "split" in refusal(project.write("c.json", pd.DataFrame(rows).to_json(orient="split")))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"input": "a"}\n{"input": "b", "expected": "x", "expected": "y"}\n'),
        ("a.jsonl", '{"input": "a", "more": [{"expected": 1, "expected": 2}]}\n'),
        ("a.jsonl", '{"input": "a: b", "expected": "x", "\\u0065xpected": "y"}\n'),
        ("a.json", '[{"input": "a", "expected": "x", "expected": "y"}]'),
    ],
)
def test_a_repeated_json_key_is_named(project, name, text):
    assert '"expected"' in refusal(project.write(name, text))


@given(
    st.lists(st.tuples(st.text('ab":\\', max_size=2), st.text('a":,\\{', max_size=4)), min_size=1)
)
def test_a_line_is_refused_exactly_when_it_repeats_a_key(pairs):
    pairs = [(f"k{key}", value) for key, value in pairs]
    line = "{" + ",".join(f"{json.dumps(key)}:{json.dumps(value)}" for key, value in pairs) + "}"
    Path("a.jsonl").write_text(line)
    if len(dict(pairs)) < len(pairs):
        assert "twice" in refusal("a.jsonl")
    else:
        assert read("a.jsonl") == [dict(pairs)]


def paragraph(city, *asked):
    qas = [
        {"id": f"{city}-{n}", "question": q, "answers": [{"text": city}]}
        for n, q in enumerate(asked)
    ]
    return {"context": f"The ferry leaves from {city}.", "qas": qas}


NESTED = {
    "version": "1.1",
    "data": [
        {"title": "North", "paragraphs": [paragraph("Oslo", "A?", "B?"), paragraph("Bodø", "C?")]},
        {"title": "South", "paragraphs": [paragraph("Bari", "D?", "E?")]},
    ],
}
RECORDS = "data[*].paragraphs[*].qas[*]"


def test_a_nested_document_gives_a_row_for_each_question(project):
    project.write("a.json", json.dumps(NESTED))
    project.write("app.py", "def answer(input, context):\n    return context.split()[-1][:-1]\n")
    check = {"exact_match": {"inputs": {"expected": "answers[*].text"}}}
    project.spec(dataset={"path": "a.json"}, target="app:answer", evaluators=check)
    assert f'records: "{RECORDS}"' in project.run(code=2).err
    finished = project.run(f"dataset.records='{RECORDS}'")
    assert finished.metrics["exact_match"]["mean"] == 1
    assert list(finished.table("rows")["title"]) == ["North"] * 3 + ["South"] * 2


def test_a_path_through_many_questions_is_refused(project):
    project.write("a.json", json.dumps(NESTED))
    inputs = {"output": "paragraphs[*].context", "expected": "paragraphs[*].qas[*].answers[*].text"}
    project.spec(dataset="a.json", evaluators={"contains": {"inputs": inputs}})
    assert f'records: "{RECORDS}"' in project.run(code=2).err


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data[*].paragraph[*]", 'Did you mean "paragraphs"'),
        ("data.paragraphs", "needs [*]"),
        ("data[?title=='North']", "takes keys"),
    ],
)
def test_a_mistaken_records_path(project, path, message):
    assert message in refusal(project.write("a.json", json.dumps(NESTED)), records=path)


def test_an_outer_field_of_the_same_name_is_kept(project):
    project.write("a.json", json.dumps([{"id": "g", "rows": [{"id": "r", "input": "Why?"}]}]))
    assert read("a.json", records="[*].rows") == [{"id": "r", "input": "Why?", "parent_id": "g"}]


def test_rows_under_keys_of_their_own(project):
    project.write("a.json", json.dumps([{f"q{n}": row} for n, row in enumerate(questions(3000))]))
    assert 'records: "[*].*"' in refusal("a.json")
    assert read("a.json", records="[*].*")[7] == questions(1, 7)[0] | {"key": "q7"}


def test_the_documented_loader_reads_a_folder_in_beirs_shape(project):
    page = (ROOT / "docs/datasets.md").read_text(encoding="utf-8")
    project.write("beir.py", re.search(r"```py\n(.*?def load.*?)```", page, re.DOTALL)[1])
    asked = [{"_id": key, "text": f"Question {key}?"} for key in ("01", "2", "3")]
    project.write("ferries/queries.jsonl", asked)
    marks = "query-id\tcorpus-id\tscore\n01\t007\t1\n01\td2\t2\n2\td3\t1\n2\td4\t0\n"
    project.write("ferries/qrels/test.tsv", marks)
    project.write("app.py", "def search(input):\n    return ['007', 'd3']\n")
    project.spec(
        dataset={"loader": "beir:load", "params": {"folder": "ferries"}},
        target="app:search",
        evaluators={"recall_at_k": {"inputs": {"retrieved_ids": "output"}}},
    )
    finished = project.run()
    assert (finished.run["rows"], finished.metrics["recall_at_k"]["mean"]) == (2, 0.75)
    assert "loader" in project.run("dataset.path=ferries", code=2).err


COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress}
COMPRESS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_a_compressed_file_reads_as_the_plain_one(project, suffix, kind):
    rows = questions(3)
    data = {
        "csv": b"\xef\xbb\xbf" + as_csv([rows[0], *(row.values() for row in rows)], ";"),
        "jsonl": "\r\n".join(map(json.dumps, rows)).encode(),
        "json": json.dumps(rows).encode(),
    }[kind]
    packed = COMPRESS[suffix](data)
    assert read(project.write(f"a.{kind}.{suffix}", packed)) == rows
    assert f"b.{kind}.{suffix} is cut short" in refusal(
        project.write(f"b.{kind}.{suffix}", packed[:-9])
    )


def test_a_file_that_expands_past_the_limit_is_refused(project):
    project.write("a.jsonl.gz", gzip.compress(b'{"input": "a"}\n' * 1_000_000) * 10)
    assert "expands to more than 50,000,000 bytes" in refusal("a.jsonl.gz")
