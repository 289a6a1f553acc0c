"""A tagger, a translator and a memory task, each with one method changed."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from seqjax.models.tagger import Tagger
from seqjax.models.translator import Translator
from seqjax.tasks import memory, tagger, translator


class Penalised:
    def loss(self, params, batch, key):
        values, metrics = super().loss(params, batch, key)
        return 2 * values + 100, metrics | {"plain": values}


class TaggerLoss(Penalised, tagger.Task):
    pass


class TranslatorLoss(Penalised, translator.Task):
    pass


class MemoryLoss(Penalised, memory.Task):
    pass


class Negated(Tagger):
    """It has the stock model's parameters, so only its outputs tell the two apart."""

    def __call__(self, inputs, deterministic=True):
        return -super().__call__(inputs, deterministic)


class Reflected(Translator):
    def embed(self, source):
        return -super().embed(source)


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, inputs, deterministic=True):
        return nn.Dense(1)(jnp.prod(inputs, -1).sum(1)[:, None, None])


def like(model, kind):
    names = {field.name for field in dataclasses.fields(model)} - {"parent", "name"}
    return kind(**{name: getattr(model, name) for name in names})


class TaggerModel(tagger.Task):
    def make_model(self):
        return like(super().make_model(), Negated)


class TranslatorModel(translator.Task):
    def make_model(self):
        return like(super().make_model(), Reflected)


class MemoryModel(memory.Task):
    def make_model(self):
        return Pooled()
