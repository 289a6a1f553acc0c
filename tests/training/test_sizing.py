"""--parameters."""

import dataclasses
import functools
import json
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import classifier, forecaster, lm, memory, tagger, translator
from seqjax.training import task_settings
from seqjax.training.dry_run import outline
from seqjax.training.run_directory import RunDirectory
from tests import labelled, own_cells, sequences, texts
from tests.own_tasks import Ridge, rows
from tests.training.small import TINY

READS = []
SMALL = [f"--{name}={value}" for name, value in TINY.items() if name != "hidden_size"]


@dataclasses.dataclass(frozen=True)
class Layer(seqjax.Task):
    """It has 4 parameters for each unit."""

    hidden_size: int = 8

    def data(self):
        READS.append(self)
        return {"train": rows(12, 0), "valid": rows(7, 1)}

    def init(self, key):
        shape = self.splits["train"]["x"].shape[1], self.hidden_size
        return {"w": jax.random.normal(key, shape), "v": jnp.ones(self.hidden_size)}

    def loss(self, params, batch, key):
        return (jnp.tanh(batch["x"] @ params["w"]) @ params["v"] - batch["y"]) ** 2


@dataclasses.dataclass(frozen=True)
class Following(Layer):
    """With 100 more for each unit, unless they are given."""

    extra: int | None = None

    def prepare(self, run):
        return dataclasses.replace(self, extra=self.extra or 100 * self.hidden_size)

    def init(self, key):
        return super().init(key) | {"extra": jnp.zeros(self.extra)}


@dataclasses.dataclass(frozen=True)
class Heads(Layer):
    heads: int = 4

    def __post_init__(self):
        assert self.hidden_size % self.heads == 0


@dataclasses.dataclass(frozen=True)
class Listed(Layer):
    hidden_size: Literal[1, 2, 99, 5000] = 2


@dataclasses.dataclass(frozen=True)
class Required(Layer):
    hidden_size: int = dataclasses.field()


class FussyLoss(Layer):
    def loss(self, params, batch, key):
        params["v"].reshape(5, -1)
        return super().loss(params, batch, key)


class Features(Layer):
    """Its data has as many columns as it has units."""

    def data(self):
        return {name: rows(9, 0) | {"x": np.ones((9, self.hidden_size), "f")} for name in ("train", "valid")}


@dataclasses.dataclass(frozen=True)
class Stacked(Ridge):
    config: seqjax.TrainingConfig = seqjax.RecurrentTrainingConfig(hidden_size=5)

    def init(self, key):
        return super().init(key) | {"cell": self.config.make_cell().init(key, 3)}


@dataclasses.dataclass(frozen=True)
class Thirds(own_cells.Leaky):
    def __post_init__(self):
        if self.hidden_size % 3:
            raise ValueError("hidden_size must be a multiple of 3")


def chosen(task, **flags):
    found = outline(task_settings.with_flags(task, flags))
    return found["settings"]["hidden_size"], found["parameters"]


def outcome(workdir):
    record = RunDirectory(workdir).record()
    leaves = jax.tree.leaves(seqjax.load(workdir)[1])
    assert record["parameters"] == sum(leaf.size for leaf in leaves)
    return (
        record["settings"] | {"parameters": None},
        [leaf.tobytes() for leaf in leaves],
        texts.logged(workdir),
    )


def test_a_field_is_chosen_and_the_data_is_read_once():
    READS.clear()
    assert chosen(Layer(), parameters=403) == (101, 404)
    assert len(READS) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "flags", "expected"),
    [
        (Layer(hidden_size=3), {}, (101, 404)),
        (Following(), {}, (4, 416)),
        (Following(), {"extra": 3}, (100, 403)),
        (Heads(), {"heads": 7}, (98, 392)),
        (Listed(), {}, (99, 396)),
        (FussyLoss(), {}, (100, 400)),
        (Features(), {}, (20, 420)),
        (Stacked(), {"cell": "elman"}, (18, 4 + 18 * (3 + 18 + 1))),
        (Stacked(), {"cell": seqjax.Elman(7)}, (18, 400)),
        (Stacked(), {"cell": "tests.training.test_sizing:Thirds"}, (18, 400)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, seqjax.Task) else "",
)
def test_a_users_task(task, flags, expected):
    assert chosen(task, parameters=403, **flags) == expected


def test_a_field_needs_no_default():
    assert chosen(task_settings.from_flags(Required, {"parameters": 40})) == (10, 40)


def built_in(name, **flags):
    package, data = {
        "lm": (lm, texts.sentences(100)),
        "classifier": (classifier, labelled.rows(60)),
        "forecaster": (forecaster, sequences.series(200)),
        "tagger": (tagger, sequences.tagged(30)),
        "translator": (translator, sequences.pairs(30)),
        "memory": (memory, None),
    }[name]
    return package.Task(package.Config(**flags), in_memory=None if data is None else {"train": data})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("lm", {"model": "feedforward", "num_layers": 2}),
        ("lm", {"num_layers": 2, "last_hidden_size": 20}),
        ("classifier", {"bidirectional": True, "embedding_size": 8}),
        ("forecaster", {}),
        ("tagger", {"character_size": 0, "embedding_size": 8}),
        ("translator", {"tokenizer": "word", "embedding_size": 8}),
        ("memory", {"cell": own_cells.Leaky(4)}),
    ],
    ids=str,
)
def test_every_task_reads_once_and_has_no_nearer_neighbour(name, flags, caplog):
    caplog.set_level("INFO", "seqjax")
    found = outline(built_in(name, parameters=30_000, **flags))
    assert len(caplog.messages) == len({*caplog.messages})
    width, count = found["settings"]["hidden_size"], found["parameters"]
    assert f"--hidden_size={width}, with {count:,} parameters" in caplog.text
    below, same, above = (
        outline(task_settings.with_flags(built_in(name, **flags), {"hidden_size": width + n}))
        for n in (-1, 0, 1)
    )
    assert same == found | {"settings": found["settings"] | {"parameters": None}}
    assert abs(count - 30_000) <= min(30_000 - below["parameters"], above["parameters"] - 30_000)


@pytest.mark.slow
def test_tied_embeddings_need_no_projection_at_their_own_width():
    task = built_in("lm", tie_output=True, embedding_size=40)
    count = chosen(task, hidden_size=40)[1]
    assert count < chosen(task, hidden_size=39)[1] and chosen(task, parameters=count) == (40, count)


@pytest.mark.slow
def test_the_run_is_that_of_its_width_to_the_bit(tmp_path):
    task = built_in("lm", cell="elman", steps=2, batch_size=2, sequence_length=8)
    seqjax.train(task, tmp_path / "sized", parameters=120_000)
    settings = RunDirectory(tmp_path / "sized").record()["settings"]
    assert settings["parameters"] == 120_000 and settings["learning_rate"] < 0.003 and settings["dropout"]
    seqjax.train(task, tmp_path / "plain", hidden_size=settings["hidden_size"])
    assert outcome(tmp_path / "sized") == outcome(tmp_path / "plain")


@pytest.mark.slow
def test_a_run_is_repeated_though_its_stored_sizes_would_choose_another_width(tmp_path):
    seqjax.train(Following(), tmp_path, parameters=403, steps=2)
    task = task_settings.from_stored(Following, RunDirectory(tmp_path).record()["settings"])
    assert task.extra == 400 and chosen(task) == (4, 416)
    assert seqjax.train(task, tmp_path) == RunDirectory(tmp_path).result()


@pytest.mark.slow
def test_flagfiles_resuming_and_repeating(cli, tmp_path):
    def train(name, *flags):
        status, _, log = cli("train_memory", *flags, f"--workdir={tmp_path / name}")
        assert status == 0, log
        record = RunDirectory(tmp_path / name).record()
        return record["settings"]["parameters"], record["settings"]["hidden_size"], record["parameters"]

    sized, plain = (f"--flagfile={tmp_path / name / 'flags.cfg'}" for name in "ac")
    expected = 200, 12, 12 * (2 + 12 + 1) + 13
    assert train("a", *SMALL, "--parameters=200") == expected
    assert train("a", *SMALL, "--parameters=200", "--steps=6") == train("a", sized) == expected
    assert train("b", sized) == expected and outcome(tmp_path / "a")[1] == outcome(tmp_path / "b")[1]
    assert train("c", sized, "--hidden_size=3") == (None, 3, 22)
    assert train("d", plain, "--parameters=200") == expected
    assert train("e", sized, f"--init_from={tmp_path / 'a'}") == (None, *expected[1:])
    assert train("a") == expected
    _, output, log = cli("train_memory", f"--flagfile={tmp_path / 'b/flags.cfg'}", "--cell=gru", "--dry_run")
    assert json.loads(output)["settings"]["hidden_size"] == 7, log
    status, _, log = cli("train_memory", *SMALL, "--parameters=400", f"--workdir={tmp_path / 'a'}")
    assert status == 2 and "it has --parameters=200, not --parameters=400" in log


@pytest.mark.slow
def test_a_sweep_varies_the_size(cli, tmp_path):
    flagfile = texts.write(tmp_path / "base.cfg", "--hidden_size=5\n--steps=2\n")
    flags = f"--task={__name__}:Layer", f"--flagfile={flagfile}", "--vary_parameters=40,80"
    for _ in range(2):
        status, _, log = cli("sweep", "train", *flags, f"--workdir={tmp_path / 'sweep'}")
        assert status == 0, log
    records = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/trial-*/run.json")]
    assert sorted((each["parameters"], each["settings"]["hidden_size"]) for each in records) == [
        (40, 10),
        (80, 20),
    ]


class Broken(Layer):
    def init(self, key):
        raise ValueError("whatever the width")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        (Ridge(), {}, "which Ridge lacks"),
        (Layer(), {"hidden_size": 8}, "chooses --hidden_size=250, and not 8"),
        (Layer(9, config=seqjax.TrainingConfig(parameters=1000)), None, "and not 9"),
        (built_in("memory"), {"hidden_size": 32}, "and not 32"),
        (Following(), {"extra": 5000}, "too few: the smallest model is that of --hidden_size=1, with 5,004"),
        (built_in("memory"), {"parameters": 10**12}, "too many: .* --hidden_size=16384"),
        (built_in("memory"), {"last_hidden_size": 4}, "at any width"),
        (built_in("classifier", model="linear"), {}, "at any width"),
        (built_in("lm", model="ngram"), {}, "without steps"),
        (built_in("forecaster", model="kalman"), {}, "without steps"),
        (built_in("memory"), {"init_from": "other"}, "--init_from and --parameters"),
        (built_in("memory"), {"cell_options": "none=1"}, "no option 'none'"),
        (Broken(), {}, "whatever the width"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(task, flags, message, tmp_path):
    with pytest.raises(ValueError if type(task) is Broken else UsageError, match=message):
        seqjax.train(task, tmp_path / "run", **{} if flags is None else {"parameters": 1000} | flags)
    assert not [*tmp_path.iterdir()]


def test_a_gap_between_widths_is_pointed_out(caplog):
    assert chosen(Heads(), heads=64, parameters=350) == (64, 256) and "not of the size" in caplog.text


@pytest.mark.parametrize("name", ["parameters", "dry_run"])
def test_a_field_may_not_take_a_flags_name(name):
    cls = dataclasses.make_dataclass("Clash", [(name, int, 1)], bases=(Ridge,), frozen=True)
    with pytest.raises(UsageError, match=f"has a field {name}.*Rename it"):
        seqjax.train(cls())


@pytest.mark.slow
def test_a_fit_stores_its_size(tmp_path):
    seqjax.train(built_in("forecaster", model="ar", order=3), tmp_path)
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(seqjax.load(tmp_path)[1]))
    assert RunDirectory(tmp_path).record()["parameters"] == count == 2 * (3 + 1)


@pytest.mark.slow
def test_data_that_depends_on_something_cached_from_the_width_is_not_shared(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Taught(seqjax.Task):
        hidden_size: int = 64

        @functools.cached_property
        def scale(self):
            return 1.0 * self.hidden_size

        def data(self):
            return dict.fromkeys(("train", "valid"), np.full((4, 1), self.scale, "f"))

        def count_tokens(self, index):
            return np.int64(4)

        def init(self, key):
            return self.scale * jnp.zeros((self.hidden_size, self.splits["train"].shape[1]))

        def loss(self, params, batch, key):
            return (batch[:, 0] - params.sum()) ** 2

    sized = seqjax.train(Taught(), tmp_path / "a", parameters=5, steps=1)
    assert sized == seqjax.train(Taught(5), tmp_path / "b", steps=1)
