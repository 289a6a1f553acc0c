"""--profile: a trace of a few steps, in which each operation is named by its pass."""

import contextlib
import gzip
import json
import logging
import re
from pathlib import Path
from typing import Any

import jax

_WARM_UP_STEPS, _STEPS = 2, 5
_OPERATION = re.compile(r'^\s*(?:ROOT )?%?(\S+) = .*op_name="([^"]*)"', re.MULTILINE)
_PASS = re.compile(r"/(forward|backward|optimizer)\b")

_log = logging.getLogger(__name__)


class Profiler:
    """Traces a few of the `remaining` steps, after a warm-up if there are enough."""

    def __init__(self, run: Path, remaining: range) -> None:
        self.steps = remaining[: _WARM_UP_STEPS + _STEPS][-_STEPS:]
        self._folder, self._programs, self._is_tracing = run / "profile", list[Any](), False

    def start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host down.
        jax.profiler.start_trace(self._folder, profiler_options=options)
        self._is_tracing = True

    def close(self) -> None:
        """Writes any trace."""
        if self._is_tracing:
            self._is_tracing, earlier = False, {*self._folder.rglob("*.trace.json.gz")}
            jax.profiler.stop_trace()
            for path in {*self._folder.rglob("*.trace.json.gz")} - earlier:
                trace, named = json.loads(gzip.decompress(path.read_bytes())), self._folder / "trace.json.gz"
                self._name_passes(trace["traceEvents"])
                named.write_bytes(gzip.compress(json.dumps(trace).encode(), 1))
                _log.info("The profile is in %s, for Perfetto. XProf reads its folder.", named)

    def call(self, program: Any) -> contextlib.AbstractContextManager[Any]:
        """Marks one run of a compiled program, which must end inside it."""
        self._programs.append(program)
        return jax.profiler.StepTraceAnnotation("train", step_num=len(self._programs) - 1)

    def _name_passes(self, events: list[dict[str, Any]]) -> None:
        """A trace has only XLA's names, such as fusion.12, which differ from one program to the next."""
        sources = {id(each): dict(_OPERATION.findall(each.as_text())) for each in self._programs}
        calls = [
            event
            for event in events
            if event.get("name", "").startswith("train") and "step_num" in event.get("args", {})
        ]
        for event in (event for event in events if "hlo_op" in event.get("args", {})):
            for call in (call for call in calls if 0 <= event["ts"] - call["ts"] <= call["dur"]):
                program = self._programs[int(call["args"]["step_num"])]
                event["args"]["op_name"] = source = sources[id(program)].get(event["args"]["hlo_op"], "")
                if found := _PASS.search(source):
                    event["name"] = f"{found[1]}: {event['name']}"
