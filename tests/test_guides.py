"""The tutorial and the guides, followed from top to bottom as a reader would."""

import re
import shlex

import pytest
from support import ROOT

GUIDES = [ROOT / "docs/tutorial.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
BLOCK = re.compile(r"(?:`([\w./]+\.\w+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ evalpipe (.*)\n((?:[^$].*\n)*)", re.MULTILINE)


def follow(project, page):
    """Save each block that comes after a file's name, and run each command. Gives their output."""
    printed = []
    for name, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name:
            project.write(name, text)
        for command, shown in COMMAND.findall(text) if language == "console" else ():
            code = 1 if "# exits with 1" in command else 0
            printed.append(project.cli(*shlex.split(command, comments=True), code=code).out)
            assert " ".join(shown.split()) in " ".join(printed[-1].split())
    return printed


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_can_be_followed(project, server, monkeypatch, page):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    printed = follow(project, page)
    assert len(printed) == page.read_text(encoding="utf-8").count("\n$ evalpipe")
    if page.stem == "tutorial":
        assert "better" in printed[3]
