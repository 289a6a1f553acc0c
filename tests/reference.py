"""The oracle: float64 NumPy loops written from the equations, a sequence and a step at a time."""

import jax
import numpy as np

import seqjax


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _gate(p, index, size):
    columns = slice(index * size, (index + 1) * size)
    return p.bias[columns], p.w_hidden[:, columns].T, p.w_input[:, columns].T


def elman(cell, p, state, x):
    b, W, U = _gate(p, 0, cell.hidden_size)
    a = b + W @ state[0] + U @ x
    return [np.tanh(a) if cell.activation == "tanh" else np.maximum(a, 0)]


def gru(cell, p, state, x):
    (h,) = state
    (b_r, W_r, U_r), (b_z, W_z, U_z), (b_g, W_g, U_g) = (_gate(p, k, cell.hidden_size) for k in range(3))
    r = sigmoid(b_r + W_r @ h + U_r @ x)
    z = sigmoid(b_z + W_z @ h + U_z @ x)
    recalled = r * (W_g @ h + p.hidden_bias) if cell.reset_after else W_g @ (r * h)
    return [z * h + (1 - z) * np.tanh(b_g + recalled + U_g @ x)]


def lstm(cell, p, state, x):
    h, c = state
    i, f, g, o = (b + W @ h + U @ x for b, W, U in (_gate(p, k, cell.hidden_size) for k in range(4)))
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def layer_norm_lstm(cell, p, state, x):
    def norm(v):
        return (v - v.mean()) / np.sqrt(v.var() + cell.epsilon)

    h, c = state
    sums = p.hidden_gain * norm(p.w_hidden.T @ h) + p.input_gain * norm(p.w_input.T @ x) + p.bias
    i, f, g, o = sums.reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(p.cell_gain * norm(c) + p.cell_bias), c]


def min_gru(cell, p, state, x):
    z, g = (p.bias + p.w_input.T @ x).reshape(2, -1)
    return [(1 - sigmoid(z)) * state[0] + sigmoid(z) * g]


def mogrifier(cell, p, state, x):
    h, c = state
    for number, factors in enumerate(p.rounds, 1):
        matrix = (factors[0] @ factors[1] if cell.rank else factors[0]).T
        if number % 2:
            x = 2 * sigmoid(matrix @ h) * x
        else:
            h = 2 * sigmoid(matrix @ x) * h
    return lstm(cell, p, [h, c], x)


def zoneout_lstm(cell, p, state, x):
    rates = cell.hidden_rate, cell.cell_rate
    return [
        d * old + (1 - d) * new for d, old, new in zip(rates, state, lstm(cell, p, state, x), strict=True)
    ]


STEPS = {
    seqjax.Elman: elman,
    seqjax.GRU: gru,
    seqjax.LSTM: lstm,
    seqjax.LayerNormLSTM: layer_norm_lstm,
    seqjax.MinGRU: min_gru,
    seqjax.MogrifierLSTM: mogrifier,
    seqjax.ZoneoutLSTM: zoneout_lstm,
}


def to_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def unroll(layer, params, xs, carry, mask=None, resets=None, reverse=False):
    """`xs` is `[B, T, D]`. Returns the final carry, the outputs and the carry after every step."""
    params, xs, carry = to_float64((params, xs, carry))
    if isinstance(layer, seqjax.Stack):
        results = []
        for inner, p, c in zip(layer.layers, params, carry, strict=True):
            results.append(unroll(inner, p, xs, c, mask, resets, reverse))
            xs = results[-1][1] + (xs if layer.residual and len(results) > 1 else 0)
        return tuple(r[0] for r in results), xs, tuple(r[2] for r in results)
    if isinstance(layer, seqjax.Bidirectional):
        ahead = unroll(layer.forward, params.forward, xs, carry.forward, mask, resets, reverse)
        behind = unroll(layer.backward, params.backward, xs, carry.backward, mask, resets, not reverse)
        pair = type(carry)
        return pair(ahead[0], behind[0]), np.concatenate([ahead[1], behind[1]], -1), pair(ahead[2], behind[2])

    if isinstance(layer, seqjax.CausalConv):

        def convolve(earlier, row, t):
            window = np.vstack([earlier, xs[row, t]])
            return window[1:], params.bias + (params.kernel * window).sum(0)

        return loop(convolve, carry, np.ones(xs.shape[:2], bool) if mask is None else mask, resets, reverse)

    batch, steps, _ = xs.shape
    parts, structure = jax.tree.flatten(carry)
    final = np.zeros((len(parts), batch, layer.hidden_size))
    states = np.zeros((len(parts), batch, steps, layer.hidden_size))
    ys = np.zeros(states.shape[1:])
    for row in range(batch):
        state = [part[row] for part in parts]
        for t in reversed(range(steps)) if reverse else range(steps):
            starts_sequence = resets is not None and resets[row, t]
            if starts_sequence and not reverse:
                state = [np.zeros_like(part) for part in state]
            if mask is None or mask[row, t]:
                state = STEPS[type(layer)](layer, params, state, xs[row, t])
                ys[row, t] = state[0]
            states[:, row, t] = state
            if starts_sequence and reverse:
                state = [np.zeros_like(part) for part in state]
        final[:, row] = state
    return structure.unflatten(final), ys, structure.unflatten(states)


def loop(step, carry, mask, resets, reverse):
    """As `unroll`, for `step(state, row, t) -> (state, y)` on trees of any shapes, and at least one step."""
    (batch, steps), rows = mask.shape, []
    zero_state, zero_y = jax.tree.map(np.zeros_like, step(jax.tree.map(lambda x: x[0], carry), 0, 0))
    for row in range(batch):
        state, ys, states = jax.tree.map(lambda x, row=row: x[row], carry), [zero_y] * steps, [None] * steps
        for t in reversed(range(steps)) if reverse else range(steps):
            starts_sequence = resets is not None and resets[row, t]
            if starts_sequence and not reverse:
                state = zero_state
            if mask[row, t]:
                state, ys[t] = step(state, row, t)
            states[t] = state
            if starts_sequence and reverse:
                state = zero_state
        rows.append((state, _stacked(ys), _stacked(states)))
    return _stacked(rows)


def _stacked(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def derivative(function, point, direction, step=1e-6):
    """The derivative of `function` along `direction`, by central differences."""

    def at(distance):
        return function(jax.tree.map(lambda x, d: x + distance * d, *to_float64((point, direction))))

    return jax.tree.map(lambda ahead, behind: (ahead - behind) / (2 * step), at(step), at(-step))


def to_bfloat16(x):
    """To the nearest number of 8 significant bits, and on a tie to the even one."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def cross_entropy(states, table, bias, targets, weights, operand=np.asarray):
    """Each token's loss, and the weighted sum's gradients to the first three arguments.

    `operand` is applied to what each matrix product takes.
    """
    states, table, bias = to_float64((operand(states), operand(table), bias))
    logits, rows = states @ table.T + bias, np.arange(len(states))
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = np.exp(log_probabilities)
    errors[rows, targets] -= 1
    errors *= weights[:, None]
    return [
        -log_probabilities[rows, targets],
        operand(errors) @ table,
        operand(errors).T @ states,
        errors.sum(0),
    ]
