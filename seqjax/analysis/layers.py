"""Gradient flow and gate activity as `analyze` gives them, for a run or a fresh cell."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import numpy as np

from seqjax.analysis.dynamics import gate_activity, gradient_norms
from seqjax.analysis.dynamics_plots import draw_gate_activity, draw_gradient_norms
from seqjax.analysis.observing import observed_inputs
from seqjax.cells.precision import mixed_precision
from seqjax.data.text.corpus import read_text
from seqjax.errors import UsageError
from seqjax.memory import check_fits, tree_bytes
from seqjax.models.cell_checks import check_takes_and_gives_arrays
from seqjax.models.config import RecurrentConfig
from seqjax.models.probe import ProbeInputs
from seqjax.pictures import PICTURE_FILE, save_picture
from seqjax.settings import MAX_SEED, Section, Settings, setting
from seqjax.tasks import load_run

_log = logging.getLogger(__name__)

_FRESH_FEATURES = 64
_MAX_CHARACTERS = 2**16
_MAX_ROWS = 64
_WARM_UP = 32
_SATURATED = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Questions(Settings):
    gradient_flow: str | None = setting(
        None,
        f"Plot gradient norm against distance in time (vanishing and exploding gradients) in {PICTURE_FILE}.",
        is_path=True,
        section=Section.DYNAMICS,
    )
    gates: str | None = setting(
        None, f"Plot each gate's activations over time in {PICTURE_FILE}.", is_path=True
    )
    text: str | None = setting(None, "The input text for --gradient_flow and --gates.", excludes=("input",))
    input: str | None = setting(
        None,
        "A file of text, or of whatever the run reads, in place of --text.",
        is_path=True,
        excludes=("text",),
    )
    distance: int = setting(100, "The maximum number of steps in either plot.", at_least=1, at_most=10_000)
    layer: int | None = setting(None, "The layer whose gates to draw, from 1. Default: the last.", at_least=1)
    seed: int = setting(
        0, "The random seed for an untrained cell's weights and inputs.", at_least=0, at_most=MAX_SEED
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text or self.input or self.layer) and not self.asked:
            raise UsageError("--text, --input and --layer are for --gradient_flow or --gates")

    @property
    def asked(self) -> bool:
        return bool(self.gradient_flow or self.gates)


def analyze_layers(subject: str | RecurrentConfig, questions: Questions, encoding: str) -> dict[str, Any]:
    """Draws the pictures for a run directory or for fresh layers, and returns their figures."""
    steps = questions.distance + 1
    if isinstance(subject, str):
        trained = load_run(subject)
        is_text = questions.input is None or trained.reads_text(questions.input)
        given = _text(questions, encoding) if is_text else None, questions.input
        name, dtype = subject, trained.config.dtype
        probe = trained.probe_inputs(*given) or observed_inputs(trained, *given)
    else:
        name, dtype = f"a fresh {subject.cell}", subject.dtype
        probe = _fresh(subject, _text(questions, encoding), steps, questions.seed)
    stack, params, xs, labels, resets = probe
    if xs.shape[1] < 2:
        raise UsageError(f"the text gives {xs.shape[1]} tokens; expected at least 2")
    if (questions.layer or 1) > len(stack.layers):
        raise UsageError(f"--layer={questions.layer}: expected at most {len(stack.layers)}")
    results: dict[str, Any] = {}
    if questions.gradient_flow:
        if xs.shape[1] < steps:
            _log.info("The input has %d steps, which is less than --distance needs.", xs.shape[1])
        in_windows = None if resets is None else windows(resets, steps)
        with mixed_precision(dtype):
            norms = gradient_norms(stack, params, windows(xs, steps), in_windows)[:steps]
        save_picture(
            questions.gradient_flow, draw_gradient_norms({name: norms}), "seqjax analyze --gradient_flow"
        )
        results["gradient_flow"] = {"plot": questions.gradient_flow, "norms": norms.tolist()}
    if questions.gates:
        starts = [] if resets is None else np.flatnonzero(resets[0, : questions.distance]).tolist()
        documents = filter(len, np.split(xs[0, : questions.distance], starts))
        with mixed_precision(dtype):
            parts = [gate_activity(stack, params, each, (questions.layer or 0) - 1) for each in documents]
        activity = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        save_picture(
            questions.gates,
            draw_gate_activity(activity, labels[: questions.distance]),
            "seqjax analyze --gates",
        )
        if len(activity) == 1:
            _log.info("The layer has no gates, so only its output is drawn.")
        saturation = {
            name.removesuffix(" gate"): _saturation(gate) for name, gate in activity.items() if name != "h"
        }
        results["gates"] = {"plot": questions.gates, "activity": saturation}
    return results


def windows(xs: np.ndarray, steps: int) -> np.ndarray:
    """Whole rows or, from a single text, windows spread over it that warm the state up before `steps`."""
    if len(xs) > 1:
        return xs[:_MAX_ROWS]
    width = min(xs.shape[1], steps + _WARM_UP)
    starts = np.unique(np.linspace(0, xs.shape[1] - width, _MAX_ROWS).astype(int))
    return xs[0, starts[:, None] + np.arange(width)]


def _text(questions: Questions, encoding: str) -> str | None:
    if questions.input is None:
        return questions.text and questions.text.encode(errors="replace").decode()
    text = ""
    for piece in read_text([questions.input], encoding).pieces():
        if len(text := text + piece) >= _MAX_CHARACTERS:
            break
    return text[:_MAX_CHARACTERS]


def _fresh(config: RecurrentConfig, text: str | None, steps: int, seed: int) -> ProbeInputs:
    """Each character gets a random embedding. Without a text, every step does."""
    for cell in config.make_pattern():
        check_takes_and_gives_arrays(cell)
    stack, rng = config.make_stack(config.make_cells()), np.random.default_rng(seed)
    ids = np.unique([*map(ord, text)], return_inverse=True)[1] if text else np.arange(2 * (steps + _WARM_UP))
    xs = rng.standard_normal((ids.max() + 1, _FRESH_FEATURES), np.float32)[ids]
    init = functools.partial(stack.init, jax.random.key(seed), _FRESH_FEATURES)
    check_fits(tree_bytes(jax.eval_shape(init)), "the layers' weights", "--hidden_size or --num_layers")
    return ProbeInputs(stack, init(), xs[None], list(text or ""))


def _saturation(gate: np.ndarray) -> dict[str, float]:
    shut, wide = gate < _SATURATED, gate > 1 - _SATURATED
    return {"mean": float(gate.mean()), "shut": float(shut.mean()), "open": float(wide.mean())}
