"""What every layer must do under every implementation. One joins with a row in `CELLS` or `LAYERS`."""

import dataclasses
import functools
import inspect
import itertools
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqjax
from tests import reference
from tests.arrays import (
    assert_an_unread_carry_does_not_matter,
    assert_close,
    assert_equal,
    inner,
    problem,
    random_like,
)
from tests.marks import slow_but

STANDARD = {
    "elman-tanh": seqjax.Elman(5),
    "elman-relu": seqjax.Elman(5, activation="relu"),
    "gru": seqjax.GRU(5),
    "gru-reset-after": seqjax.GRU(5, reset_after=True),
    "lstm": seqjax.LSTM(5),
}
CLASSIC = STANDARD | {
    "layer-norm-lstm": seqjax.LayerNormLSTM(5),
    "min-gru": seqjax.MinGRU(5),
    "mogrifier": seqjax.MogrifierLSTM(5, rounds=2),
    "mogrifier-low-rank": seqjax.MogrifierLSTM(5, rounds=3, rank=2),
    "zoneout-lstm": seqjax.ZoneoutLSTM(5, cell_rate=0.4, hidden_rate=0.2),
}
CELLS = CLASSIC | {
    "lru": seqjax.LRU(5, state_size=4),
    "rglru": seqjax.RGLRU(5, heads=2),
    "slstm": seqjax.SLSTM(5, heads=2),
}
LAYERS = CELLS | {
    "mamba": seqjax.Mamba(3, state_size=4, conv_width=3, delta_rank=2),
    "mlstm": seqjax.MLSTM(4, heads=2, conv_width=2),
    "gated-deltanet": seqjax.GatedDeltaNet(7, heads=2, conv_width=2),
    "gated-deltanet-negative": seqjax.GatedDeltaNet(7, heads=2, negative_eigenvalues=True, conv_width=2),
    "attention": seqjax.Attention(7, heads=2, window=3, rotary_base=10),
    "block": seqjax.Block(seqjax.RGLRU(4, heads=1), expansion=1.5, final_norm=True, epsilon=0.01),
}
PARALLEL = [
    *itertools.product(("min-gru", "lru", "rglru", "mamba"), ["associative"]),
    *itertools.product(("lru", "mamba", "mlstm", "gated-deltanet", "gated-deltanet-negative"), ["chunkwise"]),
]
# Given a compiler, a kernel that is missing is a failure, and no reason to test the scan twice.
EXPECTS_THE_KERNEL = jax.default_backend() == "cpu" and bool(shutil.which(os.environ.get("CXX", "c++")))
# No implementation knows any one cell, so a variant of a cell need not repeat all its cases.
CASES = [
    *((name, "auto") for name in CLASSIC if name not in ("elman-tanh", "mogrifier", "zoneout-lstm")),
    *((name, "scan") for name in ("lstm", "gru", "layer-norm-lstm", "min-gru", "mogrifier-low-rank")),
    *((name, "reference") for name in ("lstm", "gru")),
    ("min-gru", "associative"),
]
# These are slow to compile, and all must be checked as "auto" runs them.
CASES += [
    (name, "auto") for name in ("lru", "slstm", "mamba", "mlstm", "gated-deltanet-negative", "attention")
]
CASES += [("gated-deltanet-negative", "fused")]
# What these add is seen in their gradients, and in what becomes of NaN.
FURTHER = [
    ("rglru", "auto"),
    ("block", "auto"),
    ("lru", "associative"),
    ("mamba", "chunkwise"),
    ("mamba", "scan"),
    ("mlstm", "reference"),
]
every_cell = pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
seeds = st.integers(0, 2**31)


def runner(implementation):
    def checked(layer, *arguments, **options):
        if implementation == "auto" and EXPECTS_THE_KERNEL:
            expected = "none" if isinstance(layer, seqjax.Attention) else "fused"
            if isinstance(layer, seqjax.MLSTM | seqjax.GatedDeltaNet) and not options.get("return_carries"):
                expected = "chunkwise"
            assert seqjax.which_implementation(layer, *arguments, **options) == expected
        return seqjax.unroll(layer, *arguments, implementation=implementation, **options)

    checked.implementation = implementation
    return checked


def cases(pairs, quick=("lstm",), **variants):
    """A classic cell is tested with each value of a keyword. The other layers take the values in turn."""
    combinations, found = list(itertools.product(*variants.values())), []
    for index, (name, how) in enumerate(pairs):
        for extra in combinations if name in CLASSIC else [combinations[index % len(combinations)]]:
            marks = () if name in quick else pytest.mark.slow
            label = "-".join(map(str, (*extra, name, how)))
            found.append(pytest.param(LAYERS[name], runner(how), *extra, id=label, marks=marks))
    return pytest.mark.parametrize(("cell", "unroll", *variants), found)


# The quick tests check every classic cell's values, which are cheap, and other properties on the LSTM.
EVERY_PAIR = [
    *((name, "auto") for name in LAYERS),
    *((name, how) for how in ("scan", "reference") for name in LAYERS if name != "attention"),
    *PARALLEL,
]
properties = cases(CASES)


def test_every_public_layer_has_a_row():
    public = [getattr(seqjax, name) for name in seqjax.__all__]
    kinds = {each for each in public if isinstance(each, type) and issubclass(each, seqjax.Layer)}
    kinds = {each for each in kinds if not inspect.isabstract(each)}
    cells = {each for each in kinds if issubclass(each, seqjax.Cell)}
    assert {type(cell) for cell in CELLS.values()} == cells == set(seqjax.cells.BY_NAME.values())
    named = {*seqjax.layers.BY_NAME.values(), seqjax.Block}
    others = {seqjax.Stack, seqjax.Bidirectional, seqjax.CausalConv}  # These have tests of their own.
    assert {type(layer) for layer in LAYERS.values()} == kinds - others == named


@pytest.mark.skipif(not EXPECTS_THE_KERNEL, reason="the kernel needs a CPU and a compiler")
@every_cell
def test_auto_runs_the_kernel_forward_and_backward(cell):
    p = problem(cell)
    program = compiled_with_gradients("auto", cell).lower(p.inputs, p.mask, p.resets).as_text()
    assert program.count("custom_call @seqjax_unroll") == 2 and "stablehlo.while" not in program


@every_cell
def test_the_reference_is_one_plain_scan(cell):
    p = problem(cell)
    program = str(jax.make_jaxpr(lambda x: runner("reference")(cell, *x, mask=p.mask))(p.inputs))
    assert program.count(" scan[") == 1
    assert not [name for name in ("name=_tap", "checkpoint", "remat", "seqjax_") if name in program]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layer-norm-lstm", "min-gru", "mogrifier-low-rank"])
def test_the_cells_to_copy_pass_check_cell(name):
    seqjax.testing.check_cell(CELLS[name])


def both_versions(unroll, cell, p, reverse=False):
    """`unroll` and the oracle as functions of (params, xs, carry), with masks and resets."""
    options = {"mask": p.mask, "resets": p.resets, "reverse": reverse}

    def ours(inputs):  # An integer in the carry becomes a float, whose derivative is zero.
        return jax.tree.map(lambda x: x * 1.0, unroll(cell, *inputs, **options))

    return ours, lambda inputs: reference.unroll(cell, *inputs, **options)[:2]


@pytest.mark.parametrize("name", slow_but(LAYERS, *CELLS))
def test_steps_match_the_equations(name):
    cell, p = LAYERS[name], problem(LAYERS[name])
    carry = jax.tree.map(lambda x, like: x.astype(like.dtype), p.carry, cell.initial_carry(p.params))

    def step(carry, inputs):
        return cell(p.params, carry, inputs[0], reset=inputs[1])

    carry, ys = jax.lax.scan(step, carry, (p.xs.swapaxes(0, 1), p.resets.T))
    assert_close((carry, ys.swapaxes(0, 1)), reference.unroll(cell, *p.inputs, resets=p.resets)[:2])


# For the other layers, tests/oracles does this.
@cases([pair for pair in EVERY_PAIR if pair[0] in CLASSIC], quick=CLASSIC)
def test_sequences_match_the_equations(cell, unroll):
    p = problem(cell)
    assert_close(unroll(cell, *p.inputs), reference.unroll(cell, *p.inputs)[:2])


def assert_masks_resets_and_carries_match(cell, unroll, reverse):
    p = problem(cell)
    final, ys, carries = reference.unroll(cell, *p.inputs, p.mask, p.resets, reverse)
    options = {"mask": p.mask, "resets": p.resets, "reverse": reverse}
    assert_close(unroll(cell, *p.inputs, **options), (final, ys))
    assert_close(unroll(cell, *p.inputs, **options, return_carries=True), (carries, ys))


@cases(EVERY_PAIR, quick=CLASSIC)
def test_masks_resets_and_carries_match_the_equations(cell, unroll):
    assert_masks_resets_and_carries_match(cell, unroll, reverse=False)


@cases([pair for pair in EVERY_PAIR if pair[0] in CLASSIC or pair in CASES + FURTHER], quick=())
def test_masks_resets_and_carries_match_the_equations_in_reverse(cell, unroll):
    assert_masks_resets_and_carries_match(cell, unroll, reverse=True)


@cases(CASES + FURTHER, reverse=[False, True])
def test_gradients_match_finite_differences(cell, unroll, reverse):
    p = problem(cell)
    ours, oracle = both_versions(unroll, cell, p, reverse)
    weights = random_like(oracle(p.inputs), 3)
    grads = jax.jit(jax.grad(lambda inputs: inner(ours(inputs), weights)))(p.inputs)
    direction, structure = jax.tree.flatten(random_like(p.inputs, 4))
    for index in range(len(direction)):  # One array at a time, so that errors cannot cancel.
        along = structure.unflatten([d * (k == index) for k, d in enumerate(direction)])
        expected = reference.derivative(lambda inputs: inner(oracle(inputs), weights), p.inputs, along)
        assert_close(inner(grads, along), expected, 1e-4)


@properties
def test_forward_mode_matches_finite_differences(cell, unroll):
    p = problem(cell)
    ours, oracle = both_versions(unroll, cell, p)
    direction = random_like(p.inputs, 3)
    _, tangent = jax.jit(lambda x, d: jax.jvp(ours, (x,), (d,)))(p.inputs, direction)
    assert_close(tangent, reference.derivative(oracle, p.inputs, direction), 1e-4)


@cases(CASES, outer=["forward", "reverse"])
@pytest.mark.slow
def test_second_derivatives_match_finite_differences(cell, unroll, outer):
    p = problem(cell)
    ours, oracle = both_versions(unroll, cell, p)
    u, v = random_like(p.inputs, 3), random_like(p.inputs, 4)

    def slope(inputs):
        return inner(jax.grad(lambda x: inner(ours(x), ours(x)))(inputs), u)

    def oracle_slope(inputs):
        return reference.derivative(lambda x: inner(oracle(x), oracle(x)), inputs, u, 1e-5)

    if outer == "forward":
        curvature = jax.jit(lambda x: jax.jvp(slope, (x,), (v,))[1])(p.inputs)
    else:
        curvature = inner(jax.jit(jax.grad(slope))(p.inputs), v)
    assert_close(curvature, reference.derivative(oracle_slope, p.inputs, v, 1e-5), 1e-3)


@properties
def test_vmap_over_sequences_gives_per_example_gradients(cell, unroll):
    p = problem(cell)

    def loss(params, xs, carry, mask, resets):
        result = unroll(cell, params, xs, carry, mask=mask, resets=resets)
        return inner(result, result), result

    mapped = jax.vmap(jax.grad(loss, has_aux=True), (None, 0, 0, 0, 0))
    grads, result = jax.jit(mapped)(*p.inputs, p.mask, p.resets)
    assert_close(result, reference.unroll(cell, *p.inputs, p.mask, p.resets)[:2])

    def row_losses(params):
        parts = jax.tree.leaves(reference.unroll(cell, params, p.xs, p.carry, p.mask, p.resets)[:2])
        return sum((part**2).real.reshape(len(part), -1).sum(1) for part in parts)

    direction = random_like(p.params, 3)
    assert_close(
        jax.vmap(inner, (0, None))(grads, direction),
        reference.derivative(row_losses, p.params, direction),
        1e-4,
    )


@properties
def test_vmap_over_parameters(cell, unroll):
    p = problem(cell)
    members = [random_like(p.params, seed) for seed in range(3)]
    direction = random_like(p.params, 3)

    def loss(params, run):
        ys = run(cell, params, p.xs, p.carry)[1]
        return inner(ys, ys)

    stacked = jax.tree.map(lambda *xs: np.stack(xs), *members)
    losses, grads = jax.jit(jax.vmap(jax.value_and_grad(lambda params: loss(params, unroll))))(stacked)
    oracle = functools.partial(loss, run=reference.unroll)
    assert_close(losses, np.array([oracle(member) for member in members]))
    slopes = np.array([reference.derivative(oracle, member, direction) for member in members])
    assert_close(jax.vmap(inner, (0, None))(grads, direction), slopes, 1e-4)


@cases([case for case in CASES if case[0] in CLASSIC])  # The others are checkpointed by `chunk_size`, below.
def test_gradient_checkpointing_changes_no_gradient(cell, unroll):
    p = problem(cell)
    ours, _ = both_versions(unroll, cell, p)

    def gradient(function):
        return jax.jit(jax.grad(lambda inputs: jnp.sum(function(inputs)[1] ** 2)))(p.inputs)

    assert_close(gradient(jax.checkpoint(ours)), gradient(ours))


@pytest.mark.slow
@pytest.mark.parametrize("cell", STANDARD.values(), ids=STANDARD)
def test_bfloat16_keeps_parameters_and_carry_in_float32(cell):
    rounding = dataclasses.replace(cell, dtype=jnp.bfloat16)
    p = problem(rounding, scale=0.3)
    result, pull = jax.vjp(lambda params: seqjax.unroll(rounding, params, p.xs, p.carry), p.params)
    everything = (rounding.init(jax.random.key(0), 3), result, pull(result))
    assert {leaf.dtype for leaf in jax.tree.leaves(everything)} == {np.dtype(np.float32)}
    exact, exact_pull = jax.vjp(lambda params: seqjax.unroll(cell, params, p.xs, p.carry), p.params)
    assert_close(result, exact, 0.02)
    assert np.abs(result[1] - exact[1]).max() > 1e-4
    for rough, fine in zip(*map(jax.tree.leaves, (pull(result), exact_pull(exact))), strict=True):
        assert np.linalg.norm(rough - fine) < 0.03 * np.linalg.norm(fine)


@properties
def test_a_second_call_compiles_nothing(cell, unroll, caplog):
    steps = 11 if unroll.implementation == "auto" else 12  # or the two could share a program
    first, second = problem(cell, steps=steps), problem(cell, steps=steps, seed=1)
    with jax.log_compiles():
        unroll(cell, *first.inputs, mask=first.mask)
        assert "Compiling" in caplog.text
        caplog.clear()
        unroll(dataclasses.replace(cell), *second.inputs, mask=second.mask)
    assert not caplog.text


@cases(CASES, platform=["cpu", "cuda", "tpu"])
@pytest.mark.slow
def test_export(cell, unroll, platform):
    p = problem(cell, steps=48)  # An accelerator may unroll a shorter loop whole.
    ours, _ = both_versions(unroll, cell, p)
    function = jax.jit(jax.value_and_grad(lambda xs: jnp.sum(ours((p.params, xs, p.carry))[1] ** 2)))
    exported = jax.export.export(function, platforms=[platform])(p.xs)
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert "custom_call" not in text
    # For a CPU, in place of what the kernel would have saved, its gradient runs the forward loop again.
    chosen = seqjax.which_implementation(cell, *p.inputs, implementation=unroll.implementation)
    loops = {"reference": 2, "scan": 2, "fused": 3 if platform == "cpu" else 2, "associative": 0}
    if cell in CLASSIC.values():
        assert text.count("stablehlo.while") == loops[chosen]
    if platform == jax.export.default_export_platform():
        assert_close(exported.call(p.xs), function(p.xs))


@functools.cache
def compiled_with_gradients(implementation, cell, **options):
    def run(inputs, mask, resets):
        def loss(inputs):
            result = seqjax.unroll(
                cell, *inputs, mask=mask, resets=resets, implementation=implementation, **options
            )
            return inner(result, result), result

        return jax.grad(loss, has_aux=True)(inputs)

    return jax.jit(run)


@cases(CASES + FURTHER)
@settings(max_examples=15)
@given(seed=seeds, junk=st.sampled_from([np.nan, np.inf, -1e38, 7.0]))
def test_padding_never_matters(cell, unroll, seed, junk):
    p, run = problem(cell, seed=seed), compiled_with_gradients(unroll.implementation, cell)
    padded = np.where(p.mask[..., None], p.xs, np.float32(junk))
    grads, result = run((p.params, padded, p.carry), p.mask, p.resets)
    assert_equal((grads, result), run(p.inputs, p.mask, p.resets))
    assert not np.asarray(result[1])[~p.mask].any() and not np.asarray(grads[1])[~p.mask].any()


@cases(CASES + FURTHER)
def test_the_carry_of_an_empty_row_reaches_no_gradient(cell, unroll):
    assert_an_unread_carry_does_not_matter(unroll, cell)


@properties
@settings(max_examples=15)
@given(seed=seeds, cut=st.integers(1, 6), reverse=st.booleans())
def test_pieces_equal_the_whole(cell, unroll, seed, cut, reverse):
    p = problem(cell, seed=seed)
    whole = unroll(cell, *p.inputs, mask=p.mask, resets=p.resets, reverse=reverse)
    # A piece is picked out by its flags, so that every cut shares one compiled function.
    first = (np.arange(7) < cut)[None] ^ reverse
    carry, ys = unroll(cell, *p.inputs, mask=p.mask & first, resets=p.resets & first, reverse=reverse)
    carry, rest = unroll(
        cell, p.params, p.xs, carry, mask=p.mask & ~first, resets=p.resets & ~first, reverse=reverse
    )
    assert_close((carry, ys + rest), whole)


@properties
@settings(max_examples=10)
@given(seed=seeds)
def test_chunks_equal_the_whole(cell, unroll, seed):
    p, run = (
        problem(cell, seed=seed),
        functools.partial(compiled_with_gradients, unroll.implementation, cell),
    )
    assert_close(run(chunk_size=3)(p.inputs, p.mask, p.resets), run()(p.inputs, p.mask, p.resets), 1e-4)


@cases(CASES + FURTHER)
@settings(max_examples=15)
@given(seed=seeds, cut=st.integers(1, 6), reverse=st.booleans())
def test_a_reset_equals_a_fresh_start(cell, unroll, seed, cut, reverse):
    p = problem(cell, seed=seed)
    resets = np.broadcast_to(np.arange(7) == cut, p.mask.shape)
    later = ((np.arange(7) >= cut) ^ reverse)[None]
    # Not even NaN crosses.
    poisoned = np.where(later[..., None], p.xs, np.float32(np.nan))
    carry, ys = unroll(cell, p.params, poisoned, p.carry, mask=p.mask, resets=resets, reverse=reverse)
    zeros = jax.tree.map(np.zeros_like, p.carry)
    expected = reference.unroll(cell, p.params, p.xs, zeros, p.mask & later, None, reverse)
    assert_close((carry, np.where(later[..., None], ys, 0)), expected[:2])


@properties
def test_no_gradient_crosses_a_reset(cell, unroll):
    p = problem(cell)
    resets = np.broadcast_to(np.arange(7) == 3, p.mask.shape)

    def later_loss(xs, carry):
        return jnp.sum(unroll(cell, p.params, xs, carry, resets=resets)[1][:, 3:] ** 2)

    d_xs, d_carry = jax.grad(later_loss, (0, 1))(p.xs, p.carry)
    assert d_xs[:, 3:].any() and not d_xs[:, :3].any()
    assert_equal(d_carry, jax.tree.map(np.zeros_like, p.carry))
