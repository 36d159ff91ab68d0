"""Every example runs, and so does the Python on every page of the manual."""

import re
from pathlib import Path

import pytest

from tests.helpers import ROOT, python, require

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if BLOCK.search(page.read_text())]
EXAMPLES = {
    "quickstart.py": "Finished 100%",
    "subproc.py": "episodes. Mean return: 500",
    "a2c_and_signrl.py": r"a2c: best mean return \d+.*\nsignrl: best mean return 2\d\d",
    "control_laws.py": r"cascade: 100% end upright.*\nswing-up: 100% end upright",
    "log_to_c.py": r"(?s)rope +1\.(19|2).*\nPassed in .*\nBaseline: Failed .*report\.html.*policy\.c",
    "maglev.py": r"robust: stable, survives (9\d|100)%",
    "mixing_tank.py": r"error: -?0\.\d+ Pa, -?0\.00\d+ K",
}
RUN_ELSEWHERE = {ROOT / "examples/two_mass_specs.py"}  # Its own test checks the controller that it trains.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    code = "\n".join(BLOCK.findall(page.read_text()))
    for library in set(re.findall(r"\b(ray|onnxruntime)\b", code)):
        require(library)
    Path("page.py").write_text(code)
    python("page.py")


@pytest.mark.parametrize("example", sorted({*ROOT.glob("examples/*.py")} - RUN_ELSEWHERE), ids=lambda path: path.name)
def test_an_example_reports_success(example):
    assert re.search(EXAMPLES[example.name], python(example))


def test_imports_run_one_way():
    """In the order of the table on the architecture page."""
    table = [
        line.split("|")[2] for line in (ROOT / "docs/architecture.md").read_text().splitlines() if line.count("|") == 4
    ]
    layer = {name: k for k, cell in enumerate(table) for name in re.findall(r"`(\w+)/?`", cell)}
    for file in (ROOT / "sb3_signrl").rglob("*.py"):
        own = file.relative_to(ROOT / "sb3_signrl").parts[0].removesuffix(".py")
        imported = re.findall(r"from sb3_signrl\.(\w+)|from sb3_signrl import ([\w, ]+)", file.read_text())
        for name in {name for pair in imported for part in pair for name in part.split(", ")} & layer.keys():
            assert layer[name] >= layer.get(own, -1), f"{file} imports {name}"
    assert layer["cli"] < layer["signrl"] < layer["controllers"]
