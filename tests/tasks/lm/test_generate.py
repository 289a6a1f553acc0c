"""Many prompts, and stop sequences."""

import dataclasses
import json

import pytest

from seqjax.errors import UsageError
from seqjax.models import sampling
from seqjax.tasks import lm
from tests.texts import config, sentences, write

pytestmark = pytest.mark.slow

PROMPTS = ["the owl", "", "the", "字", "the cat\nthe", sentences(9), "the owl", *"abcdefgh"]
RUNS = {
    "char": {"documents": "lines", "dtype": "bfloat16"},
    "word": {"tokenizer": "word", "model": "feedforward"},
    "bpe": {"tokenizer": "bpe", "cell": "gru"},
    "ngram": {"tokenizer": "word", "model": "ngram"},
}
SAMPLING = lm.SamplingConfig(length=70, num_samples=2, temperature=1.5, top_p=0.95, seed=3)


@pytest.fixture(scope="module", params=RUNS)
def model(request, text_file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    lm.train(config(train=text_file, steps=3, **RUNS[request.param]), workdir)
    return lm.load(workdir)


def test_a_prompts_samples_depend_on_no_other_prompt(model):
    together = model.generate(PROMPTS, SAMPLING)
    assert [model.generate(prompt, SAMPLING) for prompt in PROMPTS[:6]] == together[:6]
    assert model.generate(PROMPTS[::-1], SAMPLING) == together[::-1]
    fewer = model.generate(PROMPTS, dataclasses.replace(SAMPLING, num_samples=1))
    assert fewer == [each[:1] for each in together]
    # Only the repeated prompt repeats its samples.
    assert len({text[-40:] for each in together for text in each}) == 2 * len(set(PROMPTS))
    assert model.generate([], SAMPLING) == []


def test_a_stop_sequence_cuts_the_sample_that_there_would_be(model):
    whole = list(model.continuations(PROMPTS[:5], SAMPLING))
    text = whole[0]["continuation"]
    # Within tokens, across many, in the prompt alone, and nowhere.
    for stop in ("\n", " ", "e", text[9:14], text[12:60], "the owl", "no such text"):
        found = list(model.continuations(PROMPTS[:5], dataclasses.replace(SAMPLING, stop=stop)))
        assert found == [
            each | {"continuation": parts[0], "stopped": len(parts) > 1}
            for each in whole
            for parts in [each["continuation"].split(stop)]
        ]


def test_sampling_ends_soon_after_the_stop_sequence(model, monkeypatch):
    lengths, extend = [], sampling.Sample.extend

    def watched(self, tokens, length):
        lengths.append(len(self.tokens) + len(tokens))
        return extend(self, tokens, length)

    # The first check comes in the middle of it.
    (text,) = model.generate("", dataclasses.replace(SAMPLING, num_samples=1, length=25))
    monkeypatch.setattr(sampling.Sample, "extend", watched)
    stop = text[1:].rstrip("\ufffd").rpartition("\ufffd")[2]
    model.generate("", dataclasses.replace(SAMPLING, num_samples=1, length=5000, stop=stop))
    assert 0 < max(lengths) <= 32


def test_the_command_takes_a_file_of_prompts(finished_run, cli, tmp_path):
    common = "generate", f"--workdir={finished_run}", "--length=60", "--num_samples=2", "--seed=1"
    settings = lm.SamplingConfig(length=60, num_samples=2, seed=1)
    prompts = ["the élan ", "", "the"]
    path = write(tmp_path / "a.txt", "\ufeff" + "\r\n".join(prompts))
    alone = [cli(*common, f"--prompt={prompt}")[1] for prompt in prompts]
    assert cli(*common, f"--input={path}")[1] == f"{'-' * 40}\n".join(alone)

    prompts.append("the cat\nthe")
    path = write(tmp_path / "a.jsonl", "".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    output = cli(*common, f"--input={path}", "--output_format=jsonl", r"--stop=\n")[1]
    rows = [*map(json.loads, output.splitlines())]
    assert rows == list(
        lm.load(finished_run).continuations(prompts, dataclasses.replace(settings, stop="\n"))
    )
    assert [(row["prompt"], row["sample"]) for row in rows] == [(each, n) for each in prompts for n in (0, 1)]
    assert any(row["stopped"] for row in rows)
    assert '"stopped": true' not in cli(*common, f"--input={path}", "--output_format=jsonl", r"--stop=\\n")[1]
    assert "give only one" in cli(*common, f"--input={path}", "--prompt=a")[2]
    with pytest.raises(UsageError, match="stop is empty"):
        lm.SamplingConfig(stop="")
