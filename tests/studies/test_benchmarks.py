import copy
import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import seqjax
from seqjax.benchmark import setups
from seqjax.errors import UsageError
from seqjax.studies.benchmarks import Benchmarks, print_tables

# As the first release wrote it.
OLD = Path(__file__).with_name("benchmark_format_1.json")


@pytest.fixture(scope="module")
def machine():
    import jax

    return setups.describe_setup(jax.devices()[:1], [seqjax.LSTM(2)])


@pytest.fixture
def write(machine, tmp_path):
    def write(name, *rows, **changes):
        results = copy.deepcopy(machine) | {"settings": json.loads(OLD.read_text())["settings"], "rows": rows}
        for key, value in changes.items():
            results[key] = results[key] | value if isinstance(value, dict) else value
        (path := tmp_path / f"{name}.json").write_text(json.dumps(results))
        return path

    return write


def row(*ms, **names):
    seconds = np.median(ms) / 1000
    case = {"cell": "lstm", "pass": "forward", "shape": "4x2x8", "dtype": "float32", "method": "auto"}
    figures = {"seconds": seconds, "samples": [x / 1000 for x in ms], "tokens_per_second": 8 / seconds}
    return case | figures | {"memory_bytes": 2**19} | names


def only_row(*paths, metrics=()):
    (found,), _ = Benchmarks(paths, metrics).table()
    return found


def speedups(found):
    return {name.removeprefix("speed-up, "): x for name, x in found.items() if "speed-up" in name}


def test_two_files_of_one_machine_are_repetitions(write):
    paths = write("a", row(9, 10, 11)), write("b", row(17, 20, 23), versions={"a peer": "2"})
    found = only_row(*paths)
    assert found["ms"] == pytest.approx((15, np.sqrt(np.var([10, 20], ddof=1) + (1 + 9) / 2)))
    assert found["repetitions"] == 2 and not speedups(found)
    assert any("between them" in note for note in Benchmarks(paths).notes())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"devices": [{"kind": "H100"}]}, "H100"),
        ({"host": {"cores": 977}}, "cores 977"),
        ({"host": {"id": "another"}}, "id another"),
        ({"versions": {"jax": "9"}}, "jax 9"),
        ({"environment": {"OMP_NUM_THREADS": "977"}}, "OMP_NUM_THREADS 977"),
        ({"code": {"seqjax": "edited"}}, "seqjax edited"),
        ({"settings": {"matmul_precision": "highest"}}, "precision highest"),
    ],
    ids=str,
)
def test_what_matters_is_compared_and_not_merged(write, change, cause):
    paths = write("a", row(19.4, 20, 20.6)), write("b", row(9.6, 10, 10.4), **change)
    (gain,) = speedups(only_row(*paths)).values()
    assert gain == pytest.approx((2, 2 * np.hypot(0.03, 0.04))) and str(gain) == "2.00 ± 0.10"
    assert cause in Benchmarks(paths).notes()[-1]


def test_an_edit_of_a_users_cell_is_recorded(tmp_path, monkeypatch):
    import jax

    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "edited_cell.py").write_text("import seqjax\nclass Mine(seqjax.LSTM): pass\n")
    cell = __import__("edited_cell").Mine(2)
    before = setups.describe_setup(jax.devices(), [cell])["code"]
    path.write_text(path.read_text() + "FASTER = True\n")
    after = setups.describe_setup(jax.devices(), [cell])["code"]
    assert [name for name in before if before[name] != after[name]] == ["edited_cell"]


def test_dtypes_pair_up_within_a_file_and_across_files(write):
    full, half = row(3, 4, 5), row(1, 2, 3, dtype="bfloat16")
    together = only_row(write("both", full, half))
    assert together == only_row(write("a", full), write("b", half))
    assert speedups(together)["bfloat16 over float32"].mean == 2
    gpu = {"devices": [{"kind": "H100"}]}
    found = only_row(write("cpu", full, half), write("gpu", row(1), row(0.25, dtype="bfloat16"), **gpu))
    assert {name: gain.mean for name, gain in speedups(found).items()} == {
        "cpu bfloat16 over cpu float32": 2,
        "gpu float32 over cpu float32": 4,
        "gpu bfloat16 over gpu float32": 4,
        "gpu bfloat16 over cpu bfloat16": 8,
    }
    apart = only_row(write("cpu", full), write("gpu", half, **gpu))
    assert [*speedups(apart)] == ["gpu bfloat16 over cpu float32"]


def test_a_commit_that_changes_no_code_is_a_repetition(write):
    assert not speedups(only_row(write("a", row(1, 2)), write("b", row(3, 4), git_commit="abc")))


def test_one_round_supports_two_digits(write):
    paths = write("a", row(1.911)), write("b", row(1), code={"seqjax": "edited"})
    assert [*map(str, speedups(only_row(*paths)).values())] == ["1.9"]
    assert any("spread is unknown" in note for note in Benchmarks(paths).notes())


def test_other_work_is_another_row(write):
    paths = write("a", row(1, 2)), write("b", row(3, 4), settings={"num_layers": 2, "vocab_size": 9})
    rows, columns = Benchmarks(paths).table()
    assert [each["num_layers"] for each in rows] == ["1", "2"] and "vocab_size" not in columns


def test_metrics_pick_the_columns(write, cli):
    path = write("a", row(1, 2, 3))
    output = cli("report", path, "--metrics=memory_bytes,tokens_per_second", "--output_format=csv")[1]
    (found,) = csv.DictReader(io.StringIO(output))
    figures = [(name, float(value)) for name, value in [*found.items()][5:]]
    assert figures == [("MiB", 0.5), ("tokens/s", 4000), ("tokens/s_std", pytest.approx(2000))]
    status, _, log = cli("report", path, "--metrics=gflops")
    assert status == 2 and "one of seconds, tokens_per_second, memory_bytes" in log


def test_files_of_the_first_release_are_read(write, tmp_path):
    results = json.loads(OLD.read_text())
    rounded = results | {"settings": results["settings"] | {"dtype": "bfloat16"}}
    (check := tmp_path / "check.json").write_text(json.dumps({"platform": "cpu", "a": results, "b": rounded}))
    new = write("new", row(1, 2, cell="elman", shape="6x2x8"))
    (auto, flax), _ = Benchmarks([OLD, check, new]).table()
    old = OLD.stem
    assert (auto["method"], flax["method"], auto[f"repetitions, {old} float32"]) == ("auto", "flax", 2)
    assert speedups(auto)[f"{old} bfloat16 over {old} float32"].mean == 1
    gain = results["rows"][0]["seconds"] / 0.0015
    assert speedups(auto)[f"new float32 over {old} float32"].mean == pytest.approx(gain)


@pytest.mark.parametrize("damage", [{"seconds": 0}, {"seconds": "1"}, {"samples": []}, {"samples": None}])
def test_a_damaged_file_is_named(write, damage):
    with pytest.raises(UsageError, match=r"a\.json is not as"):
        Benchmarks([write("a", row(1, 2) | damage)])


def test_curves_have_error_bars_on_log_axes(write):
    shapes = {f"4x{b}x8": b for b in (1, 4, 2)} | {f"{t}x1x8": t for t in (8, 16)}
    rows = [
        row(x, 2 * x, 3 * x, shape=s, dtype=d) for s, x in shapes.items() for d in ("float32", "bfloat16")
    ]
    figure = Benchmarks([write("a", *rows)]).draw()
    assert [axes.get_xlabel() for axes in figure.axes] == ["Sequence length", "Batch size"]
    assert {(axes.get_xscale(), axes.get_yscale(), len(axes.containers)) for axes in figure.axes} == {
        ("log", "log", 2)
    }
    line, _, (bars,) = figure.axes[1].containers[0]
    np.testing.assert_allclose(line.get_xydata(), [[1, 2], [2, 4], [4, 8]])
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], [[1, 3], [2, 6], [4, 12]])


def test_unrelated_shapes_are_listed(write):
    shapes = ["128x32x64", "35x20x192", "128x32x256"]
    (axes,) = Benchmarks([write("a", *(row(1, 2, shape=shape) for shape in shapes))]).draw().axes
    assert [label.get_text() for label in axes.get_xticklabels()] == shapes


def test_launches_are_shown_where_nothing_was_timed(write, capsys):
    names = {name: value for name, value in row(1).items() if isinstance(value, str)}
    counted = names | {"note": None, "launches": 1234, "launches_per_step": 4.625, "compile_seconds": 1.2345}
    path = write("a", counted, settings={"compile_for": "h100"}, summary=[])
    print_tables(json.loads(path.read_text()))
    assert capsys.readouterr().out.split()[-3:] == ["4.625", "1,234", "1.2"]
    assert only_row(path)["launches a step"].mean == 4.625
