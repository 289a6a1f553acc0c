"""The oracle: float64 NumPy loops written from the equations, a sequence and a step at a time."""

import jax
import numpy as np
from scipy.special import softmax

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


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.logaddexp(0, x)


def rms_norm(x, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def block_diag(*blocks):
    matrix, end = np.zeros((sum(map(len, blocks)),) * 2), 0
    for block in blocks:
        start, end = end, end + len(block)
        matrix[start:end, start:end] = block
    return matrix


def _by_gate(blocks, x, gates):
    """The products of `x` with each gate's block-diagonal matrix."""
    matrices = (block_diag(*(np.hsplit(block, gates)[gate] for block in blocks)) for gate in range(gates))
    return np.stack([x @ matrix for matrix in matrices])


def causal_conv(layer, p, earlier, x):
    window = np.vstack([earlier, x])
    return window[1:], (p.kernel * window).sum(0) + (0 if p.bias is None else p.bias)


def lru(cell, p, h, x):
    decay = np.exp(-np.exp(p.nu) + 1j * np.exp(p.theta))
    h = decay * h + np.exp(p.log_gamma) * (x @ (p.b_real + 1j * p.b_imag))
    return h, (h @ (p.c_real + 1j * p.c_imag)).real + x @ (np.diag(p.d) if p.d.ndim == 1 else p.d)


def rglru(cell, p, h, x):
    x = x if p.w_input is None else x @ p.w_input
    r, i = sigmoid(_by_gate(p.w_gates, x, 2) + p.bias.reshape(2, -1))
    a = np.exp(-8 * r * softplus(p.log_decay))
    h = a * h + np.sqrt(1 - a**2) * i * x
    return h, h


def slstm(cell, p, carry, x):
    h, c, n, m = carry
    i, f, z, o = (x @ p.w_input + p.bias).reshape(4, -1) + _by_gate(p.w_hidden, h, 4)
    new_m = np.where(n == 0, i, np.maximum(m - softplus(-f), i))
    forget, write = np.exp(m - softplus(-f) - new_m), np.exp(i - new_m)
    c, n = forget * c + write * np.tanh(z), forget * n + write
    h = sigmoid(o) * c / n
    return type(carry)(h, c, n, new_m), h


def mamba(layer, p, carry, x):
    earlier, u = causal_conv(None, p.conv, carry.conv, x @ p.w_input)
    u, ssm, states = silu(u), p.ssm, layer.state_size
    low_rank, b, c = np.split(u @ ssm.w_select, [-2 * states, -states])
    delta = softplus(low_rank @ ssm.w_delta + ssm.delta_bias)
    S = np.exp(-delta * np.exp(ssm.log_a)) * carry.state + np.outer(b, delta * u)
    return type(carry)(earlier, S), ((c @ S + ssm.d * u) * silu(x @ p.w_gate)) @ ssm.w_output


def mlstm(layer, p, carry, x):
    u, heads = x @ p.w_input, len(carry.m)
    earlier, c = causal_conv(None, p.conv, carry.conv, u)
    c = silu(c)
    qkv = np.stack([each @ block_diag(*blocks) for each, blocks in zip((c, c, u), p.w_qkv, strict=True)])
    gates = (qkv.ravel() @ p.w_gates + p.bias).reshape(2, heads)
    after = []
    memory = carry.state[..., :-1], carry.state[..., -1:]
    for q, k, v, i, f, S, n, m in zip(*qkv.reshape(3, heads, -1), *gates, *memory, carry.m, strict=True):
        k, new_m = k / np.sqrt(len(k)), max(m - softplus(-f), i)
        forget, write = np.exp(m - softplus(-f) - new_m), np.exp(i - new_m)
        S, n = forget * S + write * np.outer(k, v), forget * n + write * k[:, None]
        h = q @ S / (max(abs(q @ n[:, 0]), np.exp(-new_m)) + 1e-6)
        after.append((S, n, new_m, (h - h.mean()) / np.sqrt(h.var() + 1e-5)))
    S, n, m, h = _stacked(after)
    y = (p.cell.gain * h.ravel() + p.cell.skip * c) * silu(x @ p.w_gate)
    return type(carry)(earlier, np.concatenate([S, n], -1), m), y @ p.cell.w_output


def gated_deltanet(layer, p, carry, x):
    earlier, qkv = causal_conv(None, p.conv, carry.conv, x @ p.w_input)
    p, heads = p.cell, len(carry.state)
    deltas, betas = (x @ p.w_gates).reshape(2, heads)
    decays = np.exp(-np.exp(p.log_a) * softplus(deltas + p.delta_bias))
    betas = sigmoid(betas) * (1 + layer.negative_eigenvalues)
    after = []
    for q, k, v, a, beta, S in zip(*silu(qkv).reshape(3, heads, -1), decays, betas, carry.state, strict=True):
        q, k = (each / np.sqrt(each @ each + 1e-6) for each in (q, k))
        S = a * (np.eye(len(k)) - beta * np.outer(k, k)) @ S + beta * np.outer(k, v)
        after.append((S, p.gain * rms_norm(q @ S / np.sqrt(len(q)), 1e-6)))
    S, h = _stacked(after)
    return type(carry)(earlier, S), (h.ravel() * silu(x @ p.w_gate)) @ p.w_output


def attention(layer, p, carry, x):
    heads, position = layer.heads, int(carry.position)

    def rotated(x):
        real, imaginary = x.reshape(heads, 2, -1).swapaxes(0, 1)
        pairs = real.shape[1]
        z = (real + 1j * imaginary) * np.exp(1j * position / layer.rotary_base ** (np.arange(pairs) / pairs))
        return np.hstack([z.real, z.imag])

    keys, values, slot = carry.keys.copy(), carry.values.copy(), position % layer.window
    keys[slot], values[slot] = rotated(x @ p.w_key).ravel(), x @ p.w_value
    seen = (np.hsplit(each[: position + 1], heads) for each in (keys, values))
    ys = [softmax(K @ q / np.sqrt(len(q))) @ V for q, K, V in zip(rotated(x @ p.w_query), *seen, strict=True)]
    return type(carry)(keys, values, position + 1), np.concatenate(ys) @ p.w_output


def block(layer, p, carry, x):
    x = x if p.w_input is None else x @ p.w_input + p.bias
    carry, y = LAYERS[type(layer.layer)](layer.layer, p.layer, carry, p.gain * rms_norm(x, layer.epsilon))
    y = x + y
    if layer.expansion:
        n = p.mlp.gain * rms_norm(y, layer.epsilon)
        y = y + (silu(n @ p.mlp.w_gate) * (n @ p.mlp.w_up)) @ p.mlp.w_down
    return carry, p.final_gain * rms_norm(y, layer.epsilon) if layer.final_norm else y


# Unlike those in `STEPS`, these take the carry as it is, and return it with the output.
LAYERS = {
    seqjax.CausalConv: causal_conv,
    seqjax.LRU: lru,
    seqjax.RGLRU: rglru,
    seqjax.SLSTM: slstm,
    seqjax.Mamba: mamba,
    seqjax.MLSTM: mlstm,
    seqjax.GatedDeltaNet: gated_deltanet,
    seqjax.Attention: attention,
    seqjax.Block: block,
}


def to_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64), tree)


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

    if type(layer) in LAYERS:
        if hasattr(carry, "position"):  # An integer has no finite difference.
            carry = carry._replace(position=np.rint(carry.position))

        def step(state, row, t):
            return LAYERS[type(layer)](layer, params, state, xs[row, t])

        return loop(step, carry, np.ones(xs.shape[:2], bool) if mask is None else mask, resets, reverse)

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


def loop(step, carry, mask, resets, reverse, start=None):
    """As `unroll`, for `step(state, row, t) -> (state, y)` on trees of any shapes, and at least one step.

    A reset leads to the state `start`, which by default is zeros.
    """
    (batch, steps), rows = mask.shape, []
    zero_state, zero_y = jax.tree.map(np.zeros_like, step(jax.tree.map(lambda x: x[0], carry), 0, 0))
    start = zero_state if start is None else start
    for row in range(batch):
        state, ys, states = jax.tree.map(lambda x, row=row: x[row], carry), [zero_y] * steps, [None] * steps
        for t in reversed(range(steps)) if reverse else range(steps):
            starts_sequence = resets is not None and resets[row, t]
            if starts_sequence and not reverse:
                state = start
            if mask[row, t]:
                state, ys[t] = step(state, row, t)
            states[t] = state
            if starts_sequence and reverse:
                state = start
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
