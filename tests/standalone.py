"""Runs exported files as their users do. `in_another_process` runs them where seqjax cannot be imported."""

import json
import pickle
import re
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


class Export:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.facts = self.json("export.json")

    def __call__(self, **inputs):
        return call(self.folder / self.facts["model"], {name: inputs[name] for name in self.facts["inputs"]})

    def json(self, name):
        return json.loads((self.folder / name).read_bytes())

    def tokenizer(self, name="tokenizer.json"):
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.folder / name))

    def carry(self, rows):
        path = self.folder / "initial_carry.npz"
        return {name: x.repeat(rows, 0) for name, x in np.load(path).items()} if path.exists() else {}


def padded(rows, value=0):
    """With more padding than the longest row needs."""
    width = max(map(len, rows)) + 2
    return np.int32([[*row, *[value] * (width - len(row))] for row in rows]), np.int32(list(map(len, rows)))


def run(folder, inputs):
    model = Export(folder)
    return model(**model.carry(len(next(iter(inputs.values())))), **inputs)


def generate(folder, prompts, length):
    """Greedily, for all prompts at once."""
    model = Export(folder)
    tokenizer, facts, carry = model.tokenizer(), model.facts, model.carry(len(prompts))
    tokens, lengths = padded([[facts["start_id"], *tokenizer.encode(each).ids] for each in prompts])
    written = []
    for _ in range(length):
        found = model(tokens=tokens, lengths=lengths, **carry)
        logits = found["logits"][np.arange(len(prompts)), lengths - 1]
        if facts["unknown_id"] is not None:
            logits[:, facts["unknown_id"]] = -np.inf
        written.append(np.int32(logits.argmax(-1)))
        carry = {name: found[f"next_{name}"] for name in carry}
        tokens, lengths = written[-1][:, None], np.ones_like(lengths)
    return [tokenizer.decode(row) for row in np.transpose(written).tolist()]


def classify(folder, texts, columns):
    model = Export(folder)
    tokens, lengths = padded(
        [model.tokenizer().encode(text, add_special_tokens=False).ids for text in texts], 1
    )
    return model(tokens=tokens, lengths=lengths, **columns), model.json("labels.json")


def tag(folder, sentences):
    model = Export(folder)
    words, letters = (model.tokenizer(name).get_vocab() for name in ("tokenizer.json", "characters.json"))
    ids, lengths = padded([[words.get(re.sub(r"\d", "0", w.lower()), 0) for w in each] for each in sentences])
    characters, vectors = np.full((*ids.shape, 12), -1, np.int32), np.zeros_like(ids)
    known = (
        model.tokenizer("vector_words.json").get_vocab() if "vector_words" in model.facts["inputs"] else {}
    )
    for row, sentence in enumerate(sentences):
        for step, word in enumerate(sentence):
            characters[row, step, : len(word)] = [letters.get(letter, 0) for letter in word]
            vectors[row, step] = known.get(word) or known.get(word.lower(), 0)
    found = model(words=ids, lengths=lengths, characters=characters, vector_words=vectors)
    names = np.array(model.json("labels.json"))
    return [names[row[:n]].tolist() for row, n in zip(found["tags"], lengths, strict=True)], found["logits"]


def texts_of(model, found):
    rows = zip(found["tokens"].tolist(), found["lengths"], strict=True)
    return [" ".join(model.tokenizer().decode(row[: length - 1]).split()) for row, length in rows]


def translate(folder, sources):
    model = Export(folder)
    space = " " * (model.facts["settings"]["tokenizer"] == "bpe")
    source, lengths = padded(
        [model.tokenizer("source_tokenizer.json").encode(f"{space}{s}\n").ids for s in sources]
    )
    return texts_of(model, model(source=source, source_lengths=lengths))


def write(folder, inputs):
    return texts_of(model := Export(folder), model(**inputs))


def lstm_logits(folder, tokens):
    """A one-layer language model, from its weights alone."""
    import safetensors.numpy

    weights = safetensors.numpy.load_file(Path(folder, "model.safetensors"))
    w_input, w_hidden, bias = (
        weights[f"reader.recurrent_0.weights.{x}"] for x in ("w_input", "w_hidden", "bias")
    )
    h = c = np.zeros(len(w_hidden))
    for token in tokens:
        i, f, g, o = np.split(weights["embedding"][token] @ w_input + h @ w_hidden + bias, 4)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    return weights["output_table"] @ h + weights["output_bias"]


def in_another_process(calls):
    """The result of each call, which is the name of a function of this file and its arguments."""
    done = subprocess.run([sys.executable, "-I", __file__], input=pickle.dumps(calls), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    sys.modules["seqjax"] = None  # Importing it is now an error.
    results = [globals()[name](*arguments) for name, *arguments in pickle.load(sys.stdin.buffer)]
    pickle.dump(results, sys.stdout.buffer)
