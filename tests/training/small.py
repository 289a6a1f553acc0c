"""The smallest runs, on the adding problem."""

from seqjax.tasks import memory

TINY = {"length": 4, "hidden_size": 3, "batch_size": 4, "steps": 4, "eval_every": 2, "checkpoint_every": 2}
TINY |= {"cell": "elman", "optimizer": "sgd", "schedule": "constant"}


def train(workdir, on_log=None, **settings):
    return memory.train(memory.Config(**TINY | settings), workdir, on_log=on_log)


def flags(**settings):
    return [f"--{name}={value}" for name, value in (TINY | settings).items()]


class Stop(Exception):
    pass


def stop_at(step):
    """An `on_log` that ends the run before it saves that step."""

    def on_log(row):
        if row["step"] == step:
            raise Stop

    return on_log
