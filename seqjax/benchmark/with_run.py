"""A run's own model as runners, and its recurrent layers as cases. The run is only read."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import plan, scan
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.config import Config
from seqjax.benchmark.runner import Entry, Program, Runner, Unavailable, describe_failure, jax_steps
from seqjax.benchmark.setups import digest
from seqjax.benchmark.sizes import check_count
from seqjax.cells import Cell
from seqjax.cells.precision import mixed_precision
from seqjax.errors import UsageError
from seqjax.layers import BY_NAME, Bidirectional, Block, Stack
from seqjax.memory import check_fits, tree_bytes
from seqjax.models import named_cells
from seqjax.models.trust import trusting
from seqjax.tasks import load_run
from seqjax.training import splits, task_settings
from seqjax.training.objective import Padded, loss_of
from seqjax.training.outlines import drawn, outlined_arrays
from seqjax.training.own_optimizer import OptaxOptimizer
from seqjax.training.reading_once import reading_once
from seqjax.training.schedule_state import schedule_state
from seqjax.training.step import compiler_options, make_train_step
from seqjax.training.stepper import trace_task
from seqjax.training.task import Task


@dataclasses.dataclass(frozen=True, eq=False)
class RunModel:
    """The whole model on one batch. Its pass is "step", or "forward" for the loss as validation has it."""

    trained: Any
    task: Task
    batch: Any
    tokens: float | None
    note: str | None
    names: dict[str, str] = dataclasses.field(default_factory=dict)

    def entries(self, implementations: Sequence[str]) -> list[Entry]:
        work = {"tokens_per_second": self.tokens} if self.tokens else {}
        work["examples_per_second"] = splits.count_rows(self.batch)
        found = []
        for name in implementations:
            runner, note = None, None
            try:
                runner = self._runner(name)
                note = "; ".join(filter(None, [self.note, runner.note])) or None
            except Exception as error:
                note = describe_failure(error)
            found.append(Entry(self.names | {"method": name, "note": note}, runner, work))
        return found

    def layers(self) -> list[Case]:
        """Those that the loss gives to `unroll`, each alone."""
        cases: list[Case] = []

        def observe(layer: Any, arrays: dict[str, Any], options: dict[str, Any]) -> None:
            if hasattr(xs := arrays["xs"], "shape"):
                *batch, features = xs.shape
                steps = batch.pop(0 if options["time_major"] else -1)
                # Without a batch axis, it is under a `vmap` over the rows.
                rows = math.prod(batch) if batch else splits.count_rows(self.batch)
                cases.extend(_cases(layer, Shape(steps, rows, 0, features), self.task.config.dtype))

        # For another implementation, a model may rearrange its layers.
        with self._using("reference") as task:
            state = jax.eval_shape(trace_task(task, self.trained.run.pinned()).init_state)
            padded = Padded(self.batch, splits.count_rows(self.batch))
            jax.clear_caches()  # A function that has been traced would not call `unroll` again.
            with scan.observing(observe):
                loss = functools.partial(loss_of, task)
                jax.eval_shape(loss, state.params, state.buffers, state.carry, padded, jax.random.key(0))
        return cases

    @contextlib.contextmanager
    def _using(self, implementation: str) -> Iterator[Task]:
        """A step has one batch, whatever the run accumulates. Only a step needs the run's optimiser."""
        own: dict[str, Any] = {} if self.names.get("pass") == "step" else {"optimizer": "sgd"}
        own |= {"implementation": implementation} if hasattr(self.task.config, "implementation") else {}
        task = self.task._with(dataclasses.replace(self.task.config, accumulation_steps=1, **own))
        vars(task)["_first_batch"] = lambda: self.batch
        with plan.default_implementation(implementation):
            yield task

    def _runner(self, implementation: str) -> Runner:
        with self._using(implementation) as task:
            if task.config.uses_optax and not isinstance(task.config.optimizer, OptaxOptimizer):
                raise Unavailable("its Optax optimiser can only be given in Python, in the config of `task`")
            jax.clear_caches()  # Only a first tracing shows the plans.
            traced = trace_task(task, self.trained.run.pinned())
            if implementation != "auto" and implementation not in plan.describe(traced.plans):
                raise Unavailable("the model leaves the implementation of no recurrent layer open")
            check_fits(tree_bytes(jax.eval_shape(traced.init_state)), "the model's state", "the sizes")
            state = jax.jit(traced.init_state)()
            weights = self.trained.task._packing.pack(self.trained.params, self.trained.state)
            if _shapes(weights) == _shapes((state.params, state.buffers)):
                state = state.starting_from(*jax.tree.map(jnp.array, weights))
            batch = Padded(jax.device_put(self.batch), splits.count_rows(self.batch))
            if self.names["pass"] == "step":
                step = make_train_step(functools.partial(loss_of, task), task.config, roles=traced.roles)
                program = _steps(step, state, batch, schedule_state(task.config, ()))
            else:
                program = _forward(task, state, batch)
            return dataclasses.replace(program, plans=traced.plans).runner()


class StoredRun:
    def __init__(self, workdir: str, task: Task | type[Task] | None, trust_code: bool) -> None:
        with trusting(True) if trust_code else contextlib.nullcontext():
            self._trained = load_run(workdir, task)
            self._run, self._record = self._trained.run, self._trained.run.existing_record()
            self._task = task_settings.from_stored(task or type(self._trained.task), self._record["settings"])
        # No run can store one of Optax's.
        own = task.config.optimizer if isinstance(task, Task) and task.config.uses_optax else None
        self._optimizer: dict[str, Any] = {"optimizer": own} if own else {}
        if not self._trained.task.takes_steps:
            raise UsageError(f"the model of {workdir} is fitted without steps, so it has none to time")

    def with_defaults(self, config: Config) -> Config:
        """What `config` leaves alone is as the run has it."""
        ours, left = self._task.config, Config()
        defaults: dict[str, Any] = {
            "dtype": [ours.dtype],
            "passes": ["forward", "training", "step"],
            "implementation": [getattr(ours, "implementation", "auto"), *left.implementation],
            "matmul_precision": ours.matmul_precision,
        }
        unset = (
            name for name in defaults.keys() - config._flagged if getattr(config, name) == getattr(left, name)
        )
        return dataclasses.replace(config, **{name: defaults[name] for name in unset})

    def subjects(self, config: Config) -> tuple[list[RunModel], list[Case]]:
        """For every size, pass and dtype. Those that differ only in their dtype are neighbours."""
        sizes = config.sizes()
        check_count(math.prod(map(len, [*sizes.values(), config.passes, config.dtype])))
        if unknown := sizes.keys() - {item.name for item in task_settings.declarations(type(self._task))}:
            raise UsageError(f"--{min(unknown)}: the task of {self._run.path} has no such setting")
        # Two runs may have one name.
        identity = digest([json.dumps(self._record["settings"], sort_keys=True).encode()])
        names = {"cell": f"run {self._run.path.name}", "run": identity}
        models, cases = list[RunModel](), dict[tuple[str, ...], Case]()
        points = [dict(zip(sizes, values, strict=True)) for values in itertools.product(*sizes.values())]
        with reading_once():
            each_size = [*map(self._sized, points)]
        for given, sized in zip(points, each_size, strict=True):
            for dtype in config.dtype:
                task = sized.task._with(
                    dataclasses.replace(sized.task.config, dtype=dtype, **self._optimizer)
                )
                layers = (model := dataclasses.replace(sized, task=task)).layers()
                more = {"shape": _model_shape(layers, given, splits.count_rows(model.batch)), "dtype": dtype}
                for kind in config.passes:
                    if kind != "training":
                        models.append(dataclasses.replace(model, names=names | {"pass": kind} | more))
                    for case in (dataclasses.replace(each, kind=kind) for each in layers if kind != "step"):
                        cases[*case.names.values()] = case
        if not models and not cases:
            raise UsageError(f"--passes=training: {self._run.path} has no recurrent layer to time by itself")
        check_count(len(models) + len(cases))
        models.sort(key=lambda model: model.names["pass"])
        return models, sorted(cases.values(), key=lambda case: (case.label, case.kind, case.shape))

    @functools.cached_property
    def _prepared(self) -> RunModel | Exception:
        """As it was trained, so that a failure is the data's and no size's."""
        # Without a file, a task may fall back on a named data set.
        if (
            not getattr(self._task, "in_memory", True)
            and {"train": [], "dataset": None}.items() <= self._record["settings"].items()
        ):
            return UsageError("the run was given its data in Python")
        try:
            model = self._on_its_data({})
        except (UsageError, OSError) as error:
            return error
        found, stored = model.task.sources(), self._record["data_sha256"]
        if any(found[name].sha256 != stored[name] for name in found.keys() & stored.keys()):
            return UsageError("the data has changed since the run was trained")
        return model

    def _on_its_data(self, sizes: dict[str, int]) -> RunModel:
        task = task_settings.with_flags(self._task, sizes).prepare(self._run)
        return RunModel(self._trained, task, task._first_batch(), task.count_tokens(0), None)

    def _sized(self, sizes: dict[str, int]) -> RunModel:
        """A batch of another size has the same rows. One drawn anew could have another length."""
        model = self._with_a_batch({name: size for name, size in sizes.items() if name != "batch_size"})
        own, count = self._task.config.batch_size, splits.count_rows(model.batch)
        if (rows := sizes.get("batch_size", own)) == own and not model.note:
            return model
        task = model.task._with(dataclasses.replace(model.task.config, batch_size=rows))
        check_fits(tree_bytes(model.batch) * rows // count, "a batch", "--batch_size")
        batch, tokens = splits.take(model.batch, np.arange(rows) % count), model.tokens
        return dataclasses.replace(model, task=task, batch=batch, tokens=tokens and tokens * rows / own)

    def _with_a_batch(self, sizes: dict[str, int]) -> RunModel:
        """Its first, or random rows of that shape if the data cannot be read."""
        if isinstance(found := self._prepared, RunModel):
            return self._on_its_data(sizes) if sizes else found
        first = self._record.get("first_batch")
        if not (first and outlined_arrays(first["outline"])) or "sequence_length" in sizes:
            needs = "--sequence_length" if "sequence_length" in sizes else "this run"
            raise UsageError(f"{found}. To be timed, {needs} needs the training data") from found
        task, batch = task_settings.with_flags(self._trained.task, sizes), drawn(first["outline"], "inputs")
        note = f"on a random batch in the shape of the run's first, without the data: {found}"
        return RunModel(self._trained, task, batch, first["tokens"], note)


def _steps(step: Any, state: Any, batch: Padded, schedule: Any) -> Program:
    """The updates are scaled to nothing. Thousands on one batch could end in overflow or in denormals."""
    frozen = schedule._replace(lr_scale=0 * schedule.lr_scale)
    return jax_steps(step, state, (batch, 0, frozen), lambda state: state.train_metrics.loss)


def _forward(task: Task, state: Any, batch: Padded) -> Program:
    arguments = state.params, state.buffers, state.carry, batch

    def loss(params: Any, buffers: Any, carry: Any, batch: Padded) -> jax.Array:
        with mixed_precision(task.config.dtype):
            return loss_of(task, params, buffers, carry, batch, None)[1].metrics["loss"]

    def start(compiled: Any) -> Any:
        return lambda: compiled(*arguments).block_until_ready(), {"losses": np.array(compiled(*arguments))}

    return Program(jax.jit(loss, compiler_options=compiler_options(task.config)), arguments, start)


def _cases(layer: Any, shape: Shape, dtype: str) -> Iterator[Case]:
    """Other layers than these are timed only within the model."""
    if isinstance(layer, Stack):
        for each in layer.layers:
            yield from _cases(each, shape, dtype)
            shape = shape._replace(features=each.output_size)
        return
    is_twice = isinstance(layer, Bidirectional) and layer.forward == layer.backward
    cell: Any = layer.forward if is_twice else layer
    if isinstance(cell, Block):
        inner = Bidirectional(cell.layer) if is_twice else cell.layer
        yield from _cases(inner, shape._replace(features=cell.output_size), dtype)
        return
    sizes = shape.features, getattr(cell, "hidden_size", None), cell.output_size
    can_be_named = isinstance(cell, (Cell, *BY_NAME.values())) and dataclasses.is_dataclass(cell)
    if can_be_named and all(isinstance(size, int) for size in sizes):
        rounds = {field.name: field.default for field in dataclasses.fields(cell) if field.name == "dtype"}
        name, options = named_cells.describe(dataclasses.replace(cell, **rounds))
        label = " ".join([name, *options])
        shape = shape._replace(hidden=cell.hidden_size)
        yield Case(label + " bidirectional" * is_twice, cell, shape, "", dtype, bidirectional=is_twice)


def _model_shape(layers: list[Case], given: dict[str, int], rows: int) -> str:
    """T and H are those of the last layer, unless they are given."""
    steps, _, hidden, _ = layers[-1].shape if layers else ("-",) * 4
    return f"{given.get('sequence_length', steps)}x{rows}x{given.get('hidden_size', hidden)}"


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [*map(np.shape, jax.tree.leaves(tree))]
