"""Runs a plan: a layer whole or in its parts, and each cell by the implementation that was chosen for it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params, draw_noise
from seqjax.cells.inputs import Inputs, leading_shape
from seqjax.cells.layer import Context, Layer, apply_layer, sublayers
from seqjax.cells.shapes import where_rows
from seqjax.cells.stepwise import Stepwise
from seqjax.kernels import dispatch, tuning
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.interface import Options, Outputs, Run, Steps
from seqjax.plan import Choice, Plan

Load: TypeAlias = Callable[[str], Run]  # finds an implementation by its name


def run_layer(
    plan: Plan,
    load: Load,
    options: Options,
    layer: Layer,
    params: Params,
    carry: Carry,
    xs: Inputs,
    context: Context,
) -> tuple[Carry, Any]:
    def run(carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
        piece = context._replace(mask=steps.mask, resets=steps.resets, keys=steps.keys)
        runners = (functools.partial(each, plan, load, options) for each in (run_layer, _run_cell))
        carry, ys = apply_layer(layer, params, carry, steps.xs, piece, *runners)
        return carry, Outputs(ys)

    options = dataclasses.replace(options, reverse=context.reverse)
    steps = Steps(xs, context.mask, context.resets, context.keys)

    def in_parts() -> tuple[Carry, Any]:
        function = functools.partial(in_chunks, run) if _is_chunked_whole(layer, options) else run
        with contextlib.nullcontext() if isinstance(layer, Cell) else jax.named_scope(type(layer).__name__):
            after, outputs = function(carry, steps, options)
        return after, outputs.ys

    if not (layer.fuses_whole and (choice := plan.choice(cell := Stepwise(layer), params, xs, context))):
        return in_parts()

    def whole() -> tuple[Carry, Any]:
        start, plain = cell.wrap(carry, all_rows(xs)), steps._replace(keys=None)
        with jax.named_scope(type(layer).__name__):
            after, outputs = load("fused")(cell, params, start, plain, _with_checkpoints(options, choice, xs))
        return (outputs.carries or after)[0], outputs.ys

    return _by_platform(whole, in_parts)


def _with_checkpoints(options: Options, choice: Choice, xs: Inputs) -> Options:
    if options.chunk_size or not choice.checkpoints:
        return options
    steps, *batch_shape = leading_shape(xs)
    return dataclasses.replace(options, chunk_size=tuning.checkpoint_interval(steps, math.prod(batch_shape)))


def _is_chunked_whole(layer: Layer, options: Options) -> bool:
    """Each chunk runs through all of a layer, so that none of the outputs inside it is saved.

    Chunks are left to the cells where that saves nothing: around a single one, or if every carry is kept.
    """
    only_passes_on = layer.handles_padding_and_reverse and len(sublayers(layer)) <= 1
    return layer.is_causal and not only_passes_on and not options.return_carries


def _run_cell(
    plan: Plan,
    load: Load,
    options: Options,
    cell: Cell,
    params: Params,
    carry: Carry,
    xs: Inputs,
    context: Context,
) -> tuple[Carry, Any]:
    choice = plan.choice(cell, params, xs, context)
    assert choice
    options = _with_checkpoints(dataclasses.replace(options, reverse=context.reverse), choice, xs)

    def by(implementation: Run, takes_chunk_size: bool = False) -> tuple[Carry, Outputs]:
        def run(carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
            if steps.keys is not None:
                noise = jax.vmap(functools.partial(_draw, cell, all_rows(steps.xs)))(steps.keys)
                steps = steps._replace(keys=None, noise=noise)
            with jax.named_scope(type(cell).__name__):
                return implementation(cell, params, carry, steps, options)

        function = run if takes_chunk_size else functools.partial(in_chunks, run)
        return function(carry, Steps(xs, context.mask, context.resets, context.keys), options)

    name = choice.implementation
    chosen = functools.partial(by, load(name), dispatch.table()[name].takes_chunk_size)
    if choice.is_for_a_cpu and (lean_scan := dispatch.load_lean_scan()):
        carry, outputs = _by_platform(chosen, functools.partial(by, lean_scan))
    elif name == "fused" and dispatch.uses_the_cpus_kernel():
        carry, outputs = _by_platform(chosen, functools.partial(by, dispatch.load_gpu_kernel()))
    else:
        carry, outputs = chosen()
    return (outputs.carries if options.return_carries else carry), outputs.ys


def _by_platform(on_a_cpu: Callable[[], Any], elsewhere: Callable[[], Any]) -> Any:
    """A program that is traced on a CPU may be compiled for an accelerator."""
    if tuning.default_platform() != "cpu":
        return elsewhere()
    # Explicit sharding may give the two results different types. A cell's own error comes again below.
    with contextlib.suppress(TypeError):
        return jax.lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)
    return on_a_cpu()


def _draw(cell: Cell, rows: jax.Array, key: jax.Array) -> Any:
    """One step's noise, sharded as `rows` are."""
    noise = draw_noise(cell, key, rows.shape)
    return where_rows(rows, noise, noise)


def all_rows(xs: Inputs) -> jax.Array:
    """All true, but sharded as the batch is and varying over the mesh axes that any input varies over."""
    rows = (jnp.ones_like(x, bool).all(axis=(0, -1)) for x in jax.tree.leaves(xs))
    return functools.reduce(jnp.logical_and, rows)
