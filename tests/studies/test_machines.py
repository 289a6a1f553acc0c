"""Workers on machines that `flock` does not reach."""

import pytest

from seqjax.studies import sweep, trials
from seqjax.training.locks import LockLost
from tests.studies.test_sweeps import read
from tests.training.test_locks import elsewhere, holding  # noqa: F401

SIZES = "train_memory", {}, {"hidden_size": [2, 3, 4]}, None


def interrupt(config, count):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_trial_is_left_to_its_worker_until_that_dies(trained, elsewhere, tmp_path):  # noqa: F811
    trials.train.first = interrupt
    with pytest.raises(KeyboardInterrupt):
        sweep(*SIZES, tmp_path)
    trials.train.first, worker = lambda config, count: None, holding(elsewhere, tmp_path / ".trial-1.lock")
    assert sweep(*SIZES, tmp_path)["trials"] == {"unfinished": 1, "finished": 2}
    worker.kill()
    assert sweep(*SIZES, tmp_path)["trials"] == {"finished": 3}
    assert [size for size, *_ in trained] == [2, 3, 4, 2]


def test_a_worker_that_has_lost_its_trial_records_nothing(trained, tmp_path):
    trials.train.first = lambda config, count: (tmp_path / ".trial-1.lease.lock").unlink()
    with pytest.raises(LockLost):
        sweep(*SIZES, tmp_path)
    assert [entry["outcome"] for entry in read(tmp_path / "trials.json")] == ["unfinished"]
