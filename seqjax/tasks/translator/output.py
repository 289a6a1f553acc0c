"""Writing a file's translations."""

import json
import logging
from typing import TextIO

from seqjax.data.io.row_settings import FileFormat
from seqjax.pictures import save_png
from seqjax.tasks.translator.config import SearchConfig
from seqjax.tasks.translator.trained import TrainedModel

_log = logging.getLogger(__name__)


def write_translations(
    model: TrainedModel,
    path: str,
    file_format: FileFormat,
    search: SearchConfig,
    as_json: bool,
    plot: str | None,
    file: TextIO,
) -> None:
    """A line for each source. `plot` names a picture of the attention on the first that is not empty."""
    for source, text in model.predict_file(path, file_format, search=search):
        if plot and len(source):
            save_png(plot, model.alignment(source, search=search).draw())
            plot = None
        row = ({"source": source} if isinstance(source, str) else {}) | {"translation": text}
        print(json.dumps(row, ensure_ascii=False) if as_json else text, file=file, flush=True)
    if plot:
        _log.warning("The input has no source, so there is no picture.")
