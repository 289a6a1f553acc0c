import pytest

from seqjax import memory


@pytest.mark.parametrize(
    "command",
    [
        "analyze --cell=lstm --hidden_size=16384 --num_layers=64 --gradient_flow=x.png",
        "benchmark --cell=lstm --shapes=32x32x16384 --num_layers=64 --peers= --output=x.json",
    ],
)
def test_layers_that_cannot_fit_are_refused(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**36)
    status, _, log = cli(*command.split())
    assert status == 2 and "and this machine has 64.0. Lower" in log


def test_a_control_group_limits_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.host_bytes() > 2**28
    (tmp_path / "memory.max").write_text("1048576\n")
    assert memory.host_bytes() == 2**20
