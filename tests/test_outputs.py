import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from seqjax import benchmark
from seqjax.errors import UsageError
from seqjax.outputs import check_output, save_json, save_npz
from seqjax.pictures import save_picture, to_bytes, to_png

SAVERS = {
    ".json": lambda path, writer, value: save_json(path, {"value": value}, writer),
    ".npz": lambda path, writer, value: save_npz(path, {"value": np.array(value)}, writer),
    **dict.fromkeys(
        (".png", ".pdf", ".svg"), lambda path, writer, value: save_picture(path, Figure((value, 1)), writer)
    ),
}


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("suffix", SAVERS)
def test_only_its_writer_replaces_an_output(tmp_path, suffix):
    path, save = tmp_path / f"a{suffix}", SAVERS[suffix]
    path.touch()
    save(path, "seqjax one", 1)
    first = path.read_bytes()
    with pytest.raises(UsageError, match="no earlier output of seqjax two"):
        save(path, "seqjax two", 2)
    assert path.read_bytes() == first
    save(path, "seqjax one", 2)
    assert path.read_bytes() != first


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_users_file_is_kept_whatever_it_holds(tmp_path, suffix):
    def zipped(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.png", to_bytes(Figure((1, 1)), ".png", "seqjax one"))

    contents = [
        b"day,sales\n1,2\n",
        b'["written_by"]',
        b"PK, SK\n",
        b"\x89PNG\r\n\x1a\n\0\0",
        saved(lambda file: np.savez(file, states=np.ones(2))),
        saved(Figure((1, 1)).savefig),
        saved(lambda file: Figure((1, 1)).savefig(file, format="pdf")),
        saved(lambda file: Figure((1, 1)).savefig(file, format="svg")),
        saved(zipped),
        to_png(Figure((1, 1))),
    ]
    (link := tmp_path / f"a{suffix}").symlink_to(data := tmp_path / "data")
    for content in contents:
        data.write_bytes(content)
        with pytest.raises(UsageError, match="Give another name, or delete it"):
            SAVERS[suffix](link, "seqjax one", 1)
        assert data.read_bytes() == content


def test_outputs_stay_ordinary_files(tmp_path):
    for suffix in (".json", ".npz"):
        SAVERS[suffix](tmp_path / f"a{suffix}", "seqjax one", 3)
    assert dict(np.load(tmp_path / "a.npz")) == {"value": 3}
    assert json.loads((tmp_path / "a.json").read_text())["value"] == 3


@pytest.mark.parametrize(("name", "message"), [(".", "is a directory"), ("no/a.png", "no directory")])
def test_a_place_that_cannot_be_written_is_named(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        check_output(tmp_path / name, "seqjax one")


@pytest.mark.parametrize(("mine", "output"), [("sales.csv", "sales.csv"), ("sales.png", "sales.json")])
def test_a_benchmark_stops_before_it_times_anything(cli, tmp_path, monkeypatch, mine, output):
    monkeypatch.setattr(benchmark, "run", lambda config: pytest.fail("timed"))
    (tmp_path / mine).write_text("mine")
    status, _, log = cli("benchmark", f"--output={tmp_path / output}")
    assert status == 2 and f"{mine} exists" in log
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {mine: "mine"}


STORED = Path(__file__).parent / "formats" / "1"
COMMANDS = [
    "report lm --plot={}.png",
    "analyze --vectors=vectors.txt --plot={}.png",
    "analyze --cell=gru --hidden_size=2 --distance=2 --gradient_flow={}.png",
    "analyze --cell=gru --hidden_size=2 --distance=2 --gates={}.png",
    "evaluate --workdir=classifier --test=rows.csv --confusion={}.png",
    "predict --workdir=ar --input=series.csv --plot={}.png",
    "predict --workdir=translator --input=pairs.tsv --beam_size=1 --plot={}.png",
    "predict --workdir=lm --input=vectors.txt --states={}.npz",
]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_replaces_its_own_output_and_no_other(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(STORED)
    arguments, path = command.format(tmp_path / "a").split(), tmp_path / f"a{command[-4:]}"
    SAVERS[path.suffix](path, "seqjax benchmark", 1)
    before = path.read_bytes()
    status, output, log = cli(*arguments)
    assert (status, output, path.read_bytes()) == (2, "", before) and log.startswith(f"error: {path} exists")
    path.unlink()
    assert [cli(*arguments)[0] for _ in range(2)] == [0, 0]
