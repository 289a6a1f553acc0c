"""An implementation is imported when it is first wanted, since some use parts of JAX that are not stable.

If a release of JAX moves one, "auto" loses that implementation and nothing else.
"""

import contextlib
import functools
import importlib
import threading
from types import ModuleType
from typing import Any

import jax
import numpy as np

from seqjax.cells import Elman
from seqjax.cells.base import Params
from seqjax.cells.gates import GateParams
from seqjax.kernels.interface import Options, Steps


def module(name: str | None) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


@functools.cache
def incompatibility(name: str, platform: str | None) -> str | None:
    """An import misses the names that are looked up while tracing, so a tiny gradient is lowered as well."""
    errors: list[Exception] = []

    def loss(params: Params, xs: jax.Array) -> jax.Array:
        run = module(name).run
        return run(Elman(1), params, xs[0], Steps(xs), Options(run))[1].ys.sum()

    @jax.default_matmul_precision("default")
    def lower() -> None:
        one: Any = np.ones((1, 1), np.float32)
        try:
            gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
            traced = gradients.trace(GateParams(one, one, one[0]), one[None])
            if platform:
                traced.lower(lowering_platforms=(platform,))
        except Exception as error:
            errors.append(error)

    try:
        module(name)
    except Exception as error:
        errors.append(error)
    else:
        # A new thread is outside the caller's trace, mesh and modes. None may start while Python exits.
        with contextlib.suppress(RuntimeError):
            (thread := threading.Thread(target=lower)).start()
            thread.join()
    if not errors:
        return None
    cause = f"{type(errors[0]).__name__}: {errors[0]}".splitlines()[0]
    return f"it does not work with JAX {jax.__version__} ({cause}); upgrade seqjax, or use an earlier JAX"
