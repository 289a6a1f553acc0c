"""Times each modern layer's training pass beside the other implementations of it that run on a CPU.

Usage: python launch/measure_layers.py [LAYER ...]. Markdown goes to standard output, and each peer's time to
standard error. docs/benchmarks.md gives the method, and the packages that the peers need.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from layer_peers import PEERS, Peer, load

import seqjax
from seqjax.benchmark import timing
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.runner import describe_failure
from seqjax.benchmark.setups import describe_setup
from seqjax.experiments import allocator
from seqjax.layers import BY_NAME
from seqjax.studies.tables import render

MATRIX_STATES = ("mamba", "mlstm", "gated_deltanet")
# Of the difference's norm, relative to that of seqjax's outputs or input gradients.
TOLERANCE = 2e-3
# PyTorch's peers are tried on so few steps first, since some would take minutes on more.
TRIAL_STEPS = 64
# A peer that takes this many times as long as another gets no longer sequence.
FAR_BEHIND = 2.0

log = functools.partial(print, file=sys.stderr, flush=True)


class Problem:
    """One layer at one shape. A call gives its outputs, input gradients and parameter gradients."""

    def __init__(self, name: str, steps: int, options: argparse.Namespace) -> None:
        width, rng = options.hidden_size, np.random.default_rng(0)
        heads = max(1, width * (2 if name == "mlstm" else 1) // options.head_size)
        own = {} if name in ("lru", "mamba") else {"heads": heads}
        own |= {"attention": {"window": options.window}, "full_attention": {"window": steps}}.get(name, {})
        kind: Any = BY_NAME[name.removeprefix("full_")]
        self.layer, self.shape = kind(width, **own), Shape(steps, options.batch_size, width, width)
        self.case = Case(name, self.layer, self.shape, "training")
        self.xs, self.d_ys, _, _ = self.case.sequences()
        # Some weights start at zero, where a wrong peer would agree.
        self.params = jax.tree.map(
            lambda x: x + 0.01 * rng.standard_normal(x.shape, np.float32), initial_params(self.layer)
        )

    def ours(self, implementation: str) -> tuple[Callable[[], Any], int]:
        run = functools.partial(seqjax.unroll, self.layer, implementation=implementation)
        return self._in_jax(self.params, lambda params, xs: run(params, xs)[1])

    def theirs(self, peer: Peer) -> Callable[[], Any]:
        with contextlib.redirect_stdout(sys.stderr):
            weights, apply = peer.build(self.layer, self.params, self.shape)
        if peer.in_jax:
            return self._in_jax(weights, apply)[0]
        torch = load("torch")
        xs, d_ys = torch.tensor(self.xs, requires_grad=True), torch.tensor(self.d_ys)

        def call() -> Any:
            ys = apply(weights, xs)
            return ys.detach(), *torch.autograd.grad(ys, [xs, *weights.parameters()], d_ys)

        return call

    def _in_jax(self, weights: Any, apply: Any) -> tuple[Callable[[], Any], int]:
        """The call, and its temporary memory."""

        def training_pass(weights: Any, xs: jax.Array, d_ys: jax.Array) -> Any:
            ys, pull = jax.vjp(apply, weights, xs)
            return ys, *pull(d_ys)[::-1]

        arguments = jax.device_put((weights, self.xs, self.d_ys))
        compiled: Any = jax.jit(training_pass).lower(*arguments).compile()
        return lambda: jax.block_until_ready(
            compiled(*arguments)
        ), compiled.memory_analysis().temp_size_in_bytes


@functools.cache
def initial_params(layer: Any) -> Any:
    return jax.device_get(jax.jit(layer.init, static_argnums=1)(jax.random.key(0), layer.hidden_size))


def once(call: Callable[[], Any]) -> tuple[float, list[np.ndarray]]:
    start, results = time.perf_counter(), call()
    return time.perf_counter() - start, [np.asarray(x) for x in results[:2]]


def race(calls: dict[str, Callable[[], Any]], options: argparse.Namespace) -> dict[str, float]:
    """The seconds of the first call, which is seqjax's, and of each that agrees with it."""
    seconds, expected = {}, None
    for name, call in calls.items():
        first, found = once(call)
        expected = expected or found
        error = np.max(
            [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
        )
        if error <= TOLERANCE:
            seconds[name] = first
        else:
            log(f"  {name}: not timed, since it differs from seqjax by {error:.1e} of the norm")
    # A first call is no fair time for one that might win.
    slow = max(options.slow, FAR_BEHIND * seconds[next(iter(calls))])
    quick = {name: calls[name] for name in seconds if seconds[name] < slow}
    rounds = max(3, min(9, int(options.slow / sum(map(seconds.__getitem__, quick)))))
    for name, samples in timing.time_interleaved(quick, rounds, is_warm=True).items():
        seconds[name] = statistics.median(samples)
    for name, each in seconds.items():
        log(f"  {name}: {1000 * each:,.1f} ms{'' if name in quick else ', timed once'}")
    return seconds


class Field:
    """The peers of a layer that are still worth timing, as the sequences get longer."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._peers, self._options = list(PEERS[name]), options
        self._last: dict[Peer, tuple[int, float]] = {}  # steps and seconds
        trial = Problem(name, min(TRIAL_STEPS, *options.sequence_length), options)
        calls = self.calls(trial, with_jax=False)
        self.note({name: min(once(call)[0] for _ in range(2)) for name, call in calls.items()}, trial)

    def calls(self, problem: Problem, with_jax: bool = True) -> dict[str, Callable[[], Any]]:
        found = {}
        for peer in [peer for peer in self._peers if with_jax or not peer.in_jax]:
            try:
                if not (reason := self._obstacle(peer, problem)):
                    found[peer.name] = problem.theirs(peer)
            except ImportError as error:
                reason = describe_failure(error, is_peer=True)
            if reason:
                log(f"  {peer.name}: dropped, {reason}")
                self._peers.remove(peer)
        return found

    def note(self, seconds: dict[str, float], problem: Problem) -> None:
        self._peers = [peer for peer in self._peers if peer.name in seconds or peer.in_jax]
        self._last = {p: (problem.shape.steps, seconds[p.name]) for p in self._peers if p.name in seconds}

    def _obstacle(self, peer: Peer, problem: Problem) -> str | None:
        if peer.compiles_slowly and not self._options.all_peers:
            return "it is slow to compile, and needs --all_peers"
        if (size := peer.bytes(problem.layer, problem.shape) / 2**30) > self._options.memory:
            return f"it may need {size:.0f} GiB"
        if peer not in self._last:
            return None
        steps, seconds = self._last[peer]
        for rival, (_, theirs) in self._last.items():
            # The fastest package is shown too, and a rival whose time grows as T² may yet fall behind.
            counts = rival.is_published >= peer.is_published and rival.is_quadratic <= peer.is_quadratic
            if counts and seconds > FAR_BEHIND * theirs:
                return f"it took {seconds / theirs:.1f} times as long as {rival.name} on {steps} steps"
        expected = seconds * (problem.shape.steps / steps) ** (1 + peer.is_quadratic)
        return f"it may take {expected:.0f} s" if expected > self._options.longest else None


def measure(name: str, peak: float, options: argparse.Namespace) -> Iterator[dict[str, str]]:
    """A row for each length."""
    log(name)
    field = Field(name, options)
    for steps in sorted(options.sequence_length):
        log(f"{name}, T = {steps}")
        problem = Problem(name, steps, options)
        call, memory = problem.ours("auto")
        calls = {"auto": call} | field.calls(problem)
        if name in MATRIX_STATES and steps == options.chunkwise_length:
            calls |= {each: problem.ours(each)[0] for each in ("chunkwise", "scan")}
        field.note(seconds := race(calls, options), problem)
        row = {
            "Layer": name,
            "T": f"{steps:,}",
            "auto is": seqjax.which_implementation(problem.layer, problem.params, problem.xs),
            "ms": f"{1000 * seconds['auto']:,.1f}",
            "Share of peak": f"{problem.case.flops() / seconds['auto'] / peak:.2f}",
            "MiB": f"{memory / 2**20:,.0f}",
        }
        timed = [peer for peer in PEERS[name] if peer.name in seconds]
        for label, peers in (("peer", timed), ("package", [peer for peer in timed if peer.is_published])):
            if best := min((peer.name for peer in peers), key=seconds.__getitem__, default=None):
                row |= {f"Over the fastest {label}": f"{seconds[best] / seconds['auto']:.2f}"}
                row |= {label.capitalize(): best}
        if seconds.keys() >= {"chunkwise", "scan"}:
            row |= {f"{each}, ms": f"{1000 * seconds[each]:,.1f}" for each in ("chunkwise", "scan")}
            row["chunkwise over scan"] = f"{seconds['scan'] / seconds['chunkwise']:.2f}"
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("layers", nargs="*", default=list(PEERS), help="the layers to time")
    parser.add_argument(
        "--sequence_length", type=lambda text: [*map(int, text.split(","))], default="256,1024,4096", help="T"
    )
    parser.add_argument("--batch_size", type=int, default=8, help="B")
    parser.add_argument("--hidden_size", type=int, default=256, help="the width of the inputs and outputs")
    parser.add_argument("--head_size", type=int, default=64, help="the width of a head")
    parser.add_argument("--window", type=int, default=256, help="of attention; full_attention's is T")
    parser.add_argument("--chunkwise_length", type=int, default=1024, help="the T of chunkwise beside scan")
    parser.add_argument("--slow", type=float, default=1.5, help="seconds from which a peer is timed once")
    parser.add_argument("--longest", type=float, default=40, help="the seconds that a peer's call may take")
    parser.add_argument("--memory", type=float, default=16, help="the GiB that a peer may need")
    parser.add_argument("--all_peers", action="store_true", help="also those that take minutes to compile")
    parser.add_argument("--keep_freed_memory", action="store_true", help="tune the allocator as for training")
    options = parser.parse_args()
    if unknown := set(options.layers) - PEERS.keys():
        parser.error(f"there is no layer {min(unknown)}; expected any of {', '.join(PEERS)}")
    warnings.filterwarnings("ignore", module="jaxtyping")  # Dozens, on importing recurrentgemma.
    if options.keep_freed_memory:
        allocator.keep_freed_memory()
    with contextlib.suppress(ImportError):
        load("torch").set_flush_denormal(True)  # As XLA does. Decays make many, and they are slow.

    peak = timing.matmul_flops_per_second("cpu", "float32")
    rows = [row for name in options.layers for row in measure(name, peak, options)]
    setup = describe_setup(jax.devices(), [])
    versions = ", ".join(f"{name} {setup['versions'].get(name)}" for name in ("jax", "torch"))
    print(f"{setup['devices'][0]['kind']}, {setup['host']['cores']} cores; {versions}.")
    print(
        f"B is {options.batch_size}, the width {options.hidden_size}, and the peak {peak / 1e9:.0f} "
        "GFLOP/s.\n"
    )
    peers = ["Over the fastest peer", "Peer", "Over the fastest package", "Package"]
    print(render(rows, ["Layer", "T", "auto is", "ms", "Share of peak", "MiB", *peers], "markdown"))
    if rows := [row for row in rows if "scan, ms" in row]:
        print(
            render(rows, ["Layer", "T", "ms", "chunkwise, ms", "scan, ms", "chunkwise over scan"], "markdown")
        )


if __name__ == "__main__":
    main()
