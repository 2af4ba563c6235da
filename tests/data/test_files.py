"""Files as people save them give the same rows as clean ones, or a message that names the cause."""

import csv
import datetime
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import read, sheet

import evalpipe as ep
from evalpipe.data import datasets

CLEAN = 'input,output,expected\n"a, b",1;2,NA\nc,"say ""d""",\n'
ROWS = [
    {"input": "a, b", "output": "1;2", "expected": "NA"},
    {"input": "c", "output": 'say "d"', "expected": ""},
]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip(),
        'input;output;expected\na, b;"1;2";NA\nc;"say ""d""";\n',
        'sep=;\ninput;output;expected\na, b;"1;2";NA\nc;"say ""d""";\n',
        'input\toutput\texpected\na, b\t1;2\tNA\nc\tsay "d"\t\n',
        'input, output, expected\n"a, b", 1;2, NA\nc, "say ""d""", \n',
        CLEAN.replace("input,output", " input ,output "),
        "\n,,\n" + CLEAN.replace("\nc", "\n\n,,\n  \nc") + ",,\n\n",
        CLEAN.replace("\n", ",\n"),
        "Results of the spring run\n" + CLEAN,
        "Results,,\n" + CLEAN,
        "Results, spring; final\nExported,2024,by,the,tool\n\n" + CLEAN,
    ],
)
def test_the_same_rows(project, text):
    assert read(project.write("a.csv", text.encode())) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("name\nx;y\nz\n", [{"name": "x;y"}, {"name": "z"}]),
        ("input\na;b\nc;d\n", [{"input": "a;b"}, {"input": "c;d"}]),
        (",text\n0,a\n", [{"column_1": "0", "text": "a"}]),
        ("a,b\n\n1,2\n", [{"a": "1", "b": "2"}]),
        ("a,b\n1,2\n\n3,4\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ('a\tb\n"x" y\t"z\n', [{"a": '"x" y', "b": '"z'}]),
        (
            "a,b,c,d,e\nNA,None,00420,1.10,TRUE\n",
            [{"a": "NA", "b": "None", "c": "00420", "d": "1.10", "e": "TRUE"}],
        ),
    ],
)
def test_tables_that_only_look_odd(project, text, rows):
    assert read(project.write("a.csv", text)) == rows


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", 'a,b\n"1\n1",2\n3,4,5\n', "a.csv:4: the row has 3 fields and the header has 2"),
        ("a.csv", "input\nHello, world\nBye, all\n", "a.csv:2: the row has 2 fields"),
        ("a.csv", "a,b\n1,2\n3\n", "a.csv:3: the row has 1 field"),
        ("a.csv", "a,b,c\nx,y,2\nTotal,,2\n,,\n", "a.csv:3: this looks like a row of totals"),
        ("a.csv", "a,A \n1,2\n", 'a.csv:1: the header has "A" twice'),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', "a.csv:3: a quoted cell is not closed"),
        (
            "a.csv",
            "id,b\n1,x\n2,x\n1,x\n",
            'a.csv:4: the id "1" is a duplicate of the one at a.csv:2',
        ),
        ("a.csv", "id,b\n1,x\n,x\n", "a.csv:3: the id is empty"),
        ("a.csv", "a\né\n".encode("cp1252"), "a.csv is not UTF-8 text"),
        ("a.csv", "a\né\n".encode("utf-16"), "utf-16"),
        ("a.csv", "a\nb\n".encode("utf-16-le"), "utf-16"),
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"a": 1}\n[1]\n', "a.jsonl:2: a row should be an object"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}\n]', "a.json:3: not valid JSON"),
        (
            "a.jsonl",
            '{"a": 1}\n{"a": ' + "[" * 200 + "]" * 200 + "}",
            "a.jsonl:2.* nested more than 100",
        ),
        pytest.param(
            "a.jsonl", '{"a": 1}\n{"a": ' + "[" * 100_000, "nested more than 100", id="very deep"
        ),
        pytest.param("a.csv", "a\n" + "x" * 32_000_001, "longer than 32,000,000", id="long cell"),
        pytest.param(
            "a.jsonl", '{"a": "' + "x" * 32_000_001 + '"}', "longer than 32,000,000", id="long line"
        ),
        ("a.xlsx", "not a workbook", "can't be read as a workbook"),
        ("a.parquet", "not Parquet", "can't be read as Parquet"),
        ("a.docx", "", "not a kind of file"),
    ],
)
def test_a_message_names_the_cause(project, name, content, said):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ep.UsageError, match=said):
        ep.evaluate(name, ["json_valid"])


def test_a_bad_row_far_down_exits_2_before_any_call(project, server):
    project.write("a.csv", "input,expected\n" + "q,a\n" * 9000 + "q,a,b\n")
    project.spec(
        dataset="a.csv",
        model=server.model(),
        target={"prompt": "{input}"},
        evaluators=["exact_match"],
    )
    assert "a.csv:9002" in project.run(code=2).err
    assert not server.requests


def test_another_encoding(project):
    assert read(project.write("a.csv", "a\né\n".encode("cp1252")), encoding="cp1252") == [
        {"a": "é"}
    ]


def test_json_values_stay_as_written(project):
    project.write(
        "a.jsonl",
        '{"a": "007"}\n{"a": 1, "b": {"c": 1}}\n{"a": 12345678901234567890123, "b": {}}\n{"a": "x\u2028y \\ud800", "b": NaN}\n',
    )
    assert ep.evaluate("a.jsonl", [ep.builtin("json_valid").bind(output="a")]).reader("rows").read(
        ["a", "b"]
    ) == {
        "a": ["007", 1, 12345678901234567890123, "x\u2028y \\ud800"],
        "b": [None, {"c": 1}, {}, None],
    }


@pytest.mark.parametrize(
    "document",
    [ROWS, {"version": 1, "data": ROWS}, {key: [row[key] for row in ROWS] for key in ROWS[0]}],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_documents(project, document, indent):
    assert read(project.write("a.json", json.dumps(document, indent=indent))) == ROWS


def test_parquet_and_a_glob_of_files(project):
    project.write("parts/1.csv", CLEAN.replace("input", "Input"))
    pd.DataFrame(ROWS).to_parquet("parts/2.parquet")
    assert [row["Input"] for row in read("parts/*")] == ["a, b", "c"] * 2


def test_a_sheet():
    rows = [
        [],
        [None, "A title"],
        [None, "n", "x", "ok", "day"],
        [None, 42, 0.1 + 0.2, True, datetime.date(2024, 1, 2)],
        [],
    ]
    assert read(sheet("a.xlsx", rows)) == [
        {"n": "42", "x": "0.3", "ok": "TRUE", "day": "2024-01-02"}
    ]


def test_several_sheets():
    sheet("a.xlsx", [["a"], [1]], [["b"], [2]])
    with pytest.raises(ep.UsageError, match="Set `sheet` to one of: page0, page1"):
        read("a.xlsx")
    assert read("a.xlsx", sheet="page1") == [{"b": "2"}]


def test_a_cell_that_spells_a_list_is_a_list_where_one_is_asked_for(project):
    project.write("a.csv", 'Contexts\n"[""p"", ""q""]"\n"[\'p\', \'q\']"\n[not a list]\n')

    def count(context: list[str]):
        return len(context)

    assert list(ep.evaluate("a.csv", [count]).scores["score"]) == [2, 2, 1]


def test_two_names_for_one_field_are_an_error():
    with pytest.raises(ep.UsageError, match='"answer" or "response"'):
        ep.evaluate([{"answer": "a", "response": "b"}], ["json_valid"])


def test_rename_where_sample_and_limit(project):
    project.write(
        "a.csv", "id,year,text\n" + "".join(f"{n},{2020 + n % 2},{n}\n" for n in range(100))
    )

    def ids(**choice):
        return list(
            ep.evaluate(
                {"path": "a.csv", "rename": {"text": "output"}} | choice, ["json_valid"], save=False
            ).rows["row_id"]
        )

    assert ids(where={"year": 2021}, limit=3) == ["1", "3", "5"]
    assert len(ids(where={"year": [2020, 2021]}, sample=0.25)) == 25
    sample = ids(sample=10)
    assert sample == ids(sample=10) != ids(sample=10, seed=1)
    project.write("a.csv", Path("a.csv").read_text() + "new,2020,x\n")
    assert len(set(sample) - set(ids(sample=10))) <= 1


cells = st.text(
    st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from(',;\t"\r\n |'),
    max_size=8,
)


@given(
    st.lists(
        st.tuples(cells, cells, cells).filter(lambda row: "".join(row).strip()),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t"),
)
def test_any_table_survives_a_round_trip(rows, delimiter):
    with Path("a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("input", "output", "x"), *rows])
    assert [tuple(row.values()) for row in read("a.csv")] == rows


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | cells,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(cells, inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(values, min_size=1, max_size=5), st.booleans())
def test_any_values_survive_json_lines_and_a_stored_dataset(column, as_ascii):
    lines = "".join(
        json.dumps({"n": 1, "v": value}, ensure_ascii=as_ascii) + "\n" for value in column
    )
    Path("a.jsonl").write_text(lines, encoding="utf-8")
    ep.datasets.create("d", "a.jsonl")
    assert json.dumps([row["v"] for row in read(datasets.path_of("d"))]) == json.dumps(column)
