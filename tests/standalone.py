"""Runs exported files as their users do. `in_another_process` runs them where seqjax cannot be imported."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np


def open_model(path):
    """A function from a dict of arrays to another."""
    if Path(path).suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
    import jax

    exported = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    return lambda inputs: {name: np.asarray(x) for name, x in exported.call(inputs).items()}


def call(path, inputs):
    return open_model(path)(inputs)


def in_another_process(calls):
    """The result of each call, which is the name of a function of this file and its arguments."""
    done = subprocess.run([sys.executable, "-I", __file__], input=pickle.dumps(calls), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    sys.modules["seqjax"] = None  # Importing it is now an error.
    results = [globals()[name](*arguments) for name, *arguments in pickle.load(sys.stdin.buffer)]
    pickle.dump(results, sys.stdout.buffer)
