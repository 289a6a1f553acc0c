import math
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqjax.studies.figures import Figures
from seqjax.studies.tables import render

AWKWARD = ["[a]", "*b", r"50% & #1_{x}^2 ~ $\input{y}$", "a--b <c> |d| \"e\" 'f' !`g", "two\nlines"]


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        (Figures(0.0), "0.000"),
        (Figures(1234.6), "1,235"),
        (Figures(0.001234), "0.001234"),
        (Figures.of([math.inf, 1]), "inf"),
        (Figures(1.52345, 0.01234), "1.523 ± 0.012"),
        (Figures(1.52345, 0.0996), "1.52 ± 0.10"),
        (Figures(159_136, 2_345), "159,100 ± 2,300"),
        (Figures(-0.0004, 0.31), "0.00 ± 0.31"),
        (Figures(1.0, 0.0), "1.000 ± 0.000"),
        (Figures(1.0, 1e-12), "1.000000 ± 0.000000"),
        (Figures(2.346e-6, 1.2e-7), "2.35e-06 ± 0.12e-06"),
    ],
)
def test_digits_follow_the_spread(figures, text):
    assert str(figures) == text


@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(0.002, 50)), min_size=1, max_size=5))
def test_each_spread_in_a_column_keeps_one_or_two_digits(cells):
    table = render([{"x": Figures(*cell)} for cell in cells], ["x"], "markdown")
    for (mean, std), shown in zip(cells, re.findall(r"\| (\S+) ± (\S+) \|", table), strict=True):
        decimals = len(shown[1].partition(".")[2])
        assert len(shown[0].partition(".")[2]) == decimals
        assert 1 <= len(shown[1].replace(".", "").lstrip("0")) <= 2
        assert float(shown[0]) == pytest.approx(mean, abs=std) and float(shown[1]) == pytest.approx(
            std, rel=0.5
        )


def test_a_column_shares_its_decimals():
    rows = [{"x": Figures(1.5, 0.004)}, {"x": Figures(1.6, 0.02)}, {"x": Figures(1.71234)}]
    assert render(rows, ["x"], "table").split()[2:] == ["1.500", "±", "0.004", "1.600", "±", "0.020", "1.712"]


def test_latex_has_mathematics_in_its_figures_alone():
    rows = [{"my_name": "a_b & 5%", "n": 12_345, "x": Figures(-1234.5, 1.2)}, {"x": Figures(2e-6, 1e-7)}]
    assert render(rows, ["my_name", "n", "x"], "latex").splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"my name & n & x \\",
        r"\midrule",
        r"a\_b \& 5\% & 12,345 & $-1{,}234.5 \pm 1.2$ \\",
        r" &  & $(2.0 \pm 0.1) \times 10^{-6}$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_no_special_character_is_left_in_latex():
    lines = render([{"name": text} for text in AWKWARD], ["name"], "latex").splitlines()[4:-2]
    for line in lines:
        bare = re.sub(r"\\texttt\{\\char34\}|\\text\w+\{\}|\\[#$%&_{}]|\{[][*]?\}|-(?!-)", "", line[:-3])
        assert re.fullmatch(r"[a-z0-9 !]+", bare), line
    assert len(lines) == len(AWKWARD)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX")
def test_latex_prints_the_users_text(tmp_path):
    rows = [{"name": text, "x": Figures(math.inf)} for text in AWKWARD]
    table = render(rows, ["name", "x"], "latex")
    (tmp_path / "a.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{table}END\\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "a.pdf", "-"], text=True)
    assert all(part in text for part in ["[a]", "*b", "50% & #1", "$\\input{y}$", "a--b <c> |d|", "END"])
