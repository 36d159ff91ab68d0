"""The HTML report, the plots in it, and users' names on their way to tables and C."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from typer.testing import CliRunner

from sb3_signrl import PID, SIGNRL, Plant, analysis, specs
from sb3_signrl.analysis import plots
from sb3_signrl.cli import app
from sb3_signrl.export import export
from sb3_signrl.export.description import Description
from sb3_signrl.export.size import size_of
from sb3_signrl.report import report
from sb3_signrl.report.sections import SECTIONS
from tests.helpers import CC

SCRIPT = "<script>alert(1)</script>"
TANK = Plant(
    step=lambda x, u: (0.9 * x[0] + 0.1 * u[0], x[0]),
    output=lambda x: x[0],
    reference=2.0,
    start=[0.0, 0.0],
    actions=[(-5, 5)],
    dt=0.5,
    max_steps=80,
    specs=[specs.Overshoot(0.1), specs.SettlingTime(15), specs.Recovery(15, load=1.0, within=0.1), specs.GainMargin(6)],
    state_names=("a [m/s^2]", SCRIPT),
    output_names=("$x$ [°C]",),
    action_names=("valve */ /* N*m [%]",),
)
GOOD = PID(2.0, 0.5, 0.0)
SLOW = PID(0.1, 0.02, 0.0)


def sections_of(page):
    """The text under each heading."""
    found = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page, re.DOTALL)
    return {title: " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split()) for title, body in found}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    assert report(GOOD, TANK, path, baseline=SLOW, title=SCRIPT).passed
    return path


def test_the_verdict_comes_first_and_counts_the_baseline(page):
    found = sections_of(page.read_text())
    assert list(found) == ["PASS: 5 of 5 checks passed", *SECTIONS]
    assert "The baseline passes 3 of 5." in found["PASS: 5 of 5 checks passed"]
    assert [title for title, text in found.items() if "Does not apply" in text] == ["Learning curve"]
    assert "$x$: steady-state error [°C]" in found["Measures"]


def test_chromium_shows_every_section_asks_for_nothing_and_keeps_names_as_text(page):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("SIGNRL_REQUIRE_CHROMIUM"), "Chromium is not on PATH."
        pytest.skip("Chromium is not on PATH")
    # The page runs no script, so a second one holds it in a frame and measures it.
    Path("probe.html").write_text(f"""<iframe src="{page.as_uri()}" width="1000"></iframe><pre></pre><script>
        onload = () => {{
          const all = (selector) => [...frames[0].document.querySelectorAll(selector)];
          const attributes = all("*").flatMap((element) => [...element.attributes]);
          document.querySelector("pre").textContent = JSON.stringify({{
            headings: all("h2").filter((h) => h.offsetHeight).map((h) => h.textContent),
            heights: all("svg").map((svg) => svg.getBoundingClientRect().height),
            labels: all("svg text").map((text) => text.textContent),
            title: all("h1")[0].textContent,
            scripts: all("script").length,
            links: attributes.filter((a) => /href|src/.test(a.name)).map((a) => a.value),
            requests: frames[0].performance.getEntriesByType("resource").map((entry) => entry.name),
          }});
        }};</script>""")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom""".split()  # noqa: SIM905
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [chromium, *flags, f"--user-data-dir={Path('profile').resolve()}", Path("probe.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert seen["headings"][1:] == list(SECTIONS)
    assert len(seen["heights"]) == 5 and min(seen["heights"]) > 100
    assert seen["requests"] == [] and all(link.startswith(("#", "data:")) for link in seen["links"])
    assert seen["scripts"] == 0 and seen["title"].endswith(SCRIPT)
    assert "$x$ [°C]" in seen["labels"] and SCRIPT in "".join(seen["labels"])


def test_a_plot_has_the_set_point_the_bounds_and_the_bands():
    env = TANK.make()
    figure = plots.plot_trajectories(analysis.record(GOOD, env, 1), env)

    def lines(ax, label):
        return [(line.get_xdata()[0], line.get_ydata()[0]) for line in ax.lines if line.get_label() == label]

    output, _, action = figure.axes
    assert lines(output, "set-point") == [(0, 2)]
    np.testing.assert_allclose(lines(output, "spec"), [(0, 2.2), (15, 1.9), (15, 2.1)])
    assert [bound for _, bound in lines(action, "action bound")] == [5]
    assert action.get_title("right") == "out of view: bound at -5"


def test_the_bode_plot_is_of_the_loop_with_its_delay():
    (loop,) = analysis.check_closed_loop(PID(2.0, 0.0, 0.0), TANK.replace(delay=2))
    angles = np.array([0.01, 0.3, 3.0])
    z = np.exp(1j * angles)
    np.testing.assert_allclose(plots.loop_gains(loop.linear, angles)[:, 0], 2 * 0.1 / (z - 0.9) / z**2, rtol=1e-5)


def test_names_reach_the_c_and_its_counted_size_is_the_compilers():
    SIGNRL("RecurrentPolicy", TANK.make(integral_limits=5.0), seed=0).save("model")
    model = SIGNRL.load("model")
    header, source = export(model, ".")
    for text in ("a [m/s^2]", "error [°C]", "action[0]  valve _/ /_ N*m [%], from -5 to 5"):
        assert text in header.read_text(encoding="utf-8")
    size = size_of(Description.of(model, None, None))
    arrays = [name for name in re.findall(r"static const float (\w+)\[\]", source.read_text()) if "_test_" not in name]
    Path("size.c").write_text(
        '#include "policy.c"\n'
        f'_Static_assert({" + ".join(f"sizeof {name}" for name in arrays)} == {size.constants}, "constants");\n'
        f'_Static_assert(sizeof(policy_state) == {size.state}, "state");\n'
    )
    subprocess.run([*CC, "-Wall", "-Werror", "-c", "size.c", "-o", "size.o"], check=True)


def test_the_command_reports_a_failure_and_the_learning_curve():
    Path("tank.py").write_text("from tests.test_report import TANK, GOOD\n")
    model = SIGNRL(SLOW, TANK.make(), seed=7)
    model.learning_curve = [[100, -900.0], [200, -3.0]]
    model.save("model")
    result = CliRunner().invoke(app, "report model.zip --env tank.py:TANK --baseline tank.py:GOOD --out a/b.html")
    assert result.exit_code == 0 and "FAIL: 2 of 5 checks failed" in result.output
    found = sections_of(Path("a/b.html").read_text())
    assert "worst case for settling time of $x$" in found["Specs"]
    assert "champion's return" in found["Learning curve"]
    assert "training seed 7" in found["To reproduce"]


@pytest.mark.parametrize(
    ("env_id", "reason"), [("CartPole-v1", "not a Plant"), (None, "actions are discrete")], ids=["no plant", "discrete"]
)
def test_a_section_that_does_not_apply_says_why(env_id, reason):
    env = gym.make(env_id) if env_id else TANK.make(actions=2, specs=(), max_steps=10)
    assert report(A2C("MlpPolicy", env, seed=0, device="cpu"), env).passed is None
    found = sections_of(Path("report.html").read_text())
    assert reason in found["Margins, Bode plot and poles"]
    assert "no record of its training" in found["Learning curve"]
    assert "constants" in found["Size of the C"] and "mean return" in found["Measures"]
