"""Polyphonic music modelling on Bach's chorales, as a user would write it: on the public API alone.

    seqjax train --task=seqjax.experiments.jsb_chorales:Chorales --path=jsb-chorales-quarter.json

The file holds the split of Boulanger-Lewandowski, Bengio and Vincent (2012), as in the GitHub repository
czhuang/JSB-Chorales-dataset. docs/own-task.md gives the result.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqjax
from seqjax.layers import dropout

LOWEST_NOTE, KEYS = 21, 88


def piano_rolls(chorales: list[list[list[int]]]) -> dict[str, np.ndarray]:
    """From the MIDI notes of each step to `[chorales, steps, keys]`, with each chorale's length."""
    lengths = np.array([len(chorale) for chorale in chorales])
    notes = np.zeros((len(chorales), lengths.max(), KEYS), np.float32)
    for roll, chorale in zip(notes, chorales, strict=True):
        for keys, chord in zip(roll, chorale, strict=False):
            if not all(0 <= note - LOWEST_NOTE < KEYS for note in chord):
                raise ValueError(f"the chord {chord} has a note that no piano has")
            keys[np.array(chord, int) - LOWEST_NOTE] = 1
    return {"notes": notes, "lengths": lengths}


@dataclasses.dataclass(frozen=True)
class Chorales(seqjax.Task):
    """Predicts each step's keys, independently, from the steps before it. The loss is in nats a step."""

    path: str = seqjax.setting(
        "jsb-chorales-quarter.json", "The chorales, by split.", is_path=True, defines_result=False
    )
    dropout: float = seqjax.setting(0.5, "Dropout on the recurrent layers' outputs.", at_least=0, below=1)
    input_dropout: float = seqjax.setting(0.1, "Dropout on the notes that are read.", at_least=0, below=1)
    config: seqjax.RecurrentTrainingConfig = seqjax.RecurrentTrainingConfig(
        cell="gru",
        hidden_size=256,
        batch_size=16,
        steps=450,
        eval_every=30,
        learning_rate=0.01,
        schedule="constant",
        weight_decay=0.5,
        averaging="ema",
        ema_decay=0.98,
    )

    def data(self) -> dict[str, Any]:
        return {name: piano_rolls(split) for name, split in json.loads(Path(self.path).read_bytes()).items()}

    @property
    def stack(self) -> seqjax.Stack:
        return self.config.make_stack(self.config.make_cells(), self.dropout)

    def init(self, key: jax.Array) -> dict[str, Any]:
        # About four keys sound at once.
        output = {"kernel": jnp.zeros((self.stack.output_size, KEYS)), "bias": jnp.full(KEYS, -3.0)}
        return {"stack": self.stack.init(key, KEYS), "output": output}

    def predict(self, params: Any, notes: Any, lengths: Any, key: jax.Array | None = None) -> jax.Array:
        """Each key's logit at each step. The first step follows silence."""
        before = jnp.pad(notes[:, :-1], [(0, 0), (1, 0), (0, 0)])
        if key is not None:
            input_key, key, output_key = jax.random.split(key, 3)
            before = dropout(input_key, before, self.input_dropout)
        options = {"lengths": lengths, "key": key, "implementation": self.config.implementation}
        _, states = seqjax.unroll(self.stack, params["stack"], before, **options)
        states = states if key is None else dropout(output_key, states, self.dropout)
        return states @ params["output"]["kernel"] + params["output"]["bias"][None, None]

    def row_weights(self, batch: Any) -> Any:
        return batch["lengths"]

    def loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        notes, lengths = batch["notes"], batch["lengths"]
        nats = optax.sigmoid_binary_cross_entropy(self.predict(params, notes, lengths, key), notes).sum(-1)
        return nats.mean(1, where=jnp.arange(notes.shape[1])[None] < lengths[:, None])
