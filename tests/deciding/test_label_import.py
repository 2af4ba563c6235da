"""`labels import`: what it keeps of a sheet, and what it says of a wrong one."""

from pathlib import Path

import pandas as pd
import pytest

import evalpipe as ep
from evalpipe.results.labels.store import LabelSet


def scored(ending="first"):
    rows = [
        {"id": f"{n:04}", "input": f"q{n}", "output": f"the {ending} answer"} for n in range(20)
    ]
    return ep.evaluate(rows, ["json_valid"])


@pytest.fixture
def imported(project):
    run = scored()

    def command(file, *options, name="team", code=0):
        return project.cli("labels", "import", run.id, file, "--name", name, *options, code=code)

    return command


def stored(name="team"):
    return sorted((e.row_id, e.who, e.label, e.note) for e in LabelSet(name, None).entries())


def test_no_note_is_lost(project, imported):
    project.write(
        "a.csv", "row_id,Label,Notes,Why\n0001,yes,fine,\n0002,,unsure,because\n0003,,,\n"
    )
    said = imported("a.csv", "--who", "ann")
    assert stored() == [("0001", "ann", "yes", "fine"), ("0002", "ann", "", "unsure")]
    assert "Notes kept from lines with no label: 1" in said.out
    assert 'the column "why" was not read' in said.err
    project.write("b.csv", "row_id,label,note\n0001,,on reflection\n0002,no,\n")
    imported("b.csv", "--who", "ann")
    assert stored() == [("0001", "ann", "yes", "on reflection"), ("0002", "ann", "no", "unsure")]


def test_labels_that_are_replaced_are_counted(project, imported):
    project.write("a.csv", "row_id,label\n0001,yes\n0002,yes\n")
    project.write("b.csv", "row_id,label\n0001,yes\n0002,no\n0003,no\n")
    assert "replaced" not in imported("a.csv").out
    said = imported("b.csv").out
    assert "1 of them replaced a different label" in said and "--who" in said


def test_a_sheet_of_another_run_names_that_run(project, imported):
    other = scored("second")
    project.write("a.csv", "row_id,output,label\n0001,the second answer,yes\n")
    said = imported("a.csv", code=2).err
    assert f"those of the run {other.id}" in said and "delete" not in said


def test_a_tab_can_be_named(imported):
    with pd.ExcelWriter("two.xlsx") as book:
        for tab, text in (("ann", "yes"), ("bob", "no")):
            sheet = pd.DataFrame({"row_id": ["0001"], "label": [text]})
            sheet.to_excel(book, sheet_name=tab, index=False)
    assert "--sheet" in imported("two.xlsx", code=2).err
    imported("two.xlsx", "--sheet", "bob", "--who", "bob")
    assert stored() == [("0001", "bob", "no", "")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_can_be_named(imported, encoding):
    Path("a.csv").write_text("row_id,label,note\n0001,yes,café\n", encoding=encoding)
    assert f"--encoding {encoding}" in imported("a.csv", code=2).err
    imported("a.csv", "--encoding", encoding, "--who", "ann")
    assert stored() == [("0001", "ann", "yes", "café")]


def test_several_mistakes_are_told_at_once(project, imported):
    lines = "".join(f"{n:04},maybe\n" for n in range(5, 17))
    project.write("a.csv", f"row_id,label\n3,yes\n{lines}")
    said = imported("a.csv", code=2).err
    assert 'It has "0003"' in said and "leading zeros" in said
    assert 'a.csv:11: row 0013: the label "maybe"' in said and "and 3 more" in said


def test_an_export_of_two_people_imports_again(project, imported):
    for who, text in (("ann", "yes"), ("bob", "no")):
        project.write("a.csv", f"row_id,label,note\n0001,{text},\n0002,,from {who}\n")
        imported("a.csv", "--who", who)
    project.cli("labels", "export", "team", "both.csv")
    assert not imported("both.csv", name="copy").err
    assert stored("copy") == stored() and len(stored()) == 4
    assert '--who is "cy"' in imported("both.csv", "--who", "cy", code=2).err
