"""A forecaster as it is exported: from a history to a forecast and its interval, in the data's own units."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.data.series.scaling import Scale
from seqjax.interop import Signature
from seqjax.models.forecaster import Inputs
from seqjax.tasks.forecaster import scoring

if TYPE_CHECKING:
    from seqjax.tasks.forecaster.inference import TrainedModel


def signature(trained: "TrainedModel") -> Signature:
    preprocessor, (lookback, horizon) = trained.preprocessor, trained.config.window
    blank, columns = preprocessor.blank_inputs(lookback, horizon)._asdict(), preprocessor.columns_by_input
    scales = np.array(list(preprocessor.series_scales.values()) or [preprocessor.scale], np.float32)

    def function(given: dict[str, jax.Array]) -> dict[str, jax.Array]:
        rows = given["targets"].shape[0]
        own: Any = jnp.take(scales, given.get("series", jnp.zeros(rows, int)), axis=0, fill_value=np.nan)

        def scale(name: str) -> Scale:
            places = np.array([preprocessor.columns.index(column) for column in columns[name]], int)
            return Scale(*(own[:, None, part, places] for part in range(len(Scale._fields))))

        def window(name: str) -> jax.Array:
            """The last steps. Those that a short history lacks are missing."""
            (_, steps, width), is_number = blank[name].shape, blank[name].dtype == np.float32
            if not width:
                return jnp.zeros((rows, steps, 0), blank[name].dtype)
            last = given[name].at[:, jnp.arange(-steps, 0) + given[name].shape[1]]
            found = last.get(mode="fill", fill_value=np.nan if is_number else 0, wrap_negative_indices=False)
            return scale(name).encode(found) if is_number else found.reshape(rows, steps, width)

        inputs, units = Inputs(*map(window, blank)), scale("targets")
        bounded = functools.partial(preprocessor.bounded, units=units, past=inputs.targets)
        found = bounded(trained.as_function()(trained.params, inputs))
        reach = scoring.widths_of(trained.state, horizon)[None] * scoring.history_scale(inputs.targets)
        bounds = {"forecast": found, "lower": bounded(found - reach), "upper": found + reach}
        return {name: units.decode(each) for name, each in bounds.items()}

    example = {name: each for name, each in blank.items() if each.size}
    facts: dict[str, Any] = {"columns": {name: columns[name] for name in example}}
    if preprocessor.series_scales:
        example["series"], facts["series"] = np.zeros(1, np.int32), list(preprocessor.series_scales)
    return Signature(function, example, facts=facts | {"categories": preprocessor.categories})
