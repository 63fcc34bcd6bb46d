"""What docs/architecture.md says about adding to the code."""

import ast
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.app import ROOT

SOURCE = sorted((ROOT / "tensorlib").rglob("*.py"))
RULE = """
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.health import proofs
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, tensor_finding

LARGE = Threshold("large_weight", 100)

@rule("large", RuleKind.CAUSE, "a weight is large", advice="Shrink it.", proof=proofs.by("histogram"),
      signal="largest", thresholds=(LARGE,))
def large(evidence):
    for series in evidence.series(Role.WEIGHT):
        finding = tensor_finding("error", series[-1], "It is large.")
        yield Measurement(evidence[series[-1]].max, finding, evidence.limits[LARGE])
"""
FORMAT = """
import numpy as np
from tensorlib.core.entry import Entry
from tensorlib.sources.formats.file_format import Format, Recogniser
from tensorlib.sources.io.arrays import Raw

def read(file):
    yield Entry("weight", Raw(file.blob, 4, (file.blob.size - 4,), "uint8"))

FORMAT = Format(as_file=Recogniser(lambda path, head: head.startswith(b"TOY!"), read), model_suffixes=(".toy.md",))
"""


def test_a_package_holds_no_logic():
    packages = [ast.parse(path.read_text("utf-8")) for path in SOURCE if path.name == "__init__.py"]
    assert [node for tree in packages for node in ast.walk(tree) if isinstance(node, ast.Call | ast.FunctionDef)] == []


@pytest.mark.slow
def test_a_rule_takes_one_file_and_a_format_two(tmp_path):
    copy = shutil.copytree(ROOT / "tensorlib", tmp_path / "tensorlib", ignore=shutil.ignore_patterns("demo"))
    (copy / "health/rules/storage/large.py").write_text(RULE)
    (copy / "sources/formats/toy.py").write_text(FORMAT)
    listed = copy / "sources/formats/registry.py"
    listed.write_text(
        listed.read_text().replace("_MODULES = (", "from tensorlib.sources.formats import toy\n_MODULES = (toy, ")
    )
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step_3.toy.md").write_bytes(b"TOY!" + bytes(range(200)))

    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "tensorlib.cli", *arguments], cwd=tmp_path, capture_output=True)

    (finding,) = json.loads(command("check", "run", "--json").stdout)["findings"]
    assert (finding["rule"], finding["name"], finding["step"]) == ("large", "weight", 3)
    assert finding["evidence"] == {"largest": 199}
    assert command("check", "run", "--set", "large_weight=200").returncode == 0
    assert command("export", "run", "--format", "html", "--out", ".").returncode == 0
    assert "It is large.<br><b>What to do:</b> Shrink it.</p><figure><img" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
