"""The manual's commands and code are run, and its links and tables checked."""

import re
import shlex

import pytest
import torch

import tensorlib
from tensorlib.health.rulebook import RULES, THRESHOLDS
from tests.support.app import ROOT

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize("line", [line for block in blocks("sh") for line in block.splitlines()])
def test_a_command_works(line, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*shlex.split(line)[1:])
    assert (result.status, result.err, bool(result.out)) == (0, "", True)


def test_the_python_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(2, 1)
    given = {"model": model, "loader": [(torch.ones(3, 2), torch.ones(3, 1))], "criterion": torch.nn.MSELoss()}
    for block in blocks("python"):
        exec(block, given | {"optimizer": torch.optim.SGD(model.parameters(), 0.1)})
    assert tensorlib.open("runs/a").steps("gradients/weight") == [0]


def test_links_lead_somewhere():
    links = [path.parent / link for path, text in PAGES.items() for link in re.findall(r"\]\(([^)#]+)", text)]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_table_of_rules_is_that_of_their_declarations(cli):
    rows = re.findall(r"^\| `([a-z-]+)` \|(.*)\|$", PAGES[ROOT / "docs/findings.md"], re.MULTILINE)
    assert {name: text.strip() for name, text in rows} == {name: rule.title for name, rule in RULES.items()}
    assert all(len(rule.description) > 1 for rule in RULES.values())
    assert re.findall(r"Signal (\w+):", cli("rules", *RULES).out) == [RULES[name].signal for name in sorted(RULES)]
    listed = re.findall(r"--set (\w+)=(\S+)", cli("rules", *RULES).out)
    assert {name: float(value) for name, value in listed} == {
        name: threshold.default for name, threshold in THRESHOLDS.items()
    }
