"""`seqjax analyze`"""

import dataclasses
import sys
from typing import Any

from seqjax.analysis import VectorSpace, layers
from seqjax.errors import UsageError
from seqjax.experiments.command import command
from seqjax.models.config import RecurrentConfig
from seqjax.pictures import PICTURE_FILE, check_picture
from seqjax.settings import Section, Settings, setting
from seqjax.strict_json import to_json
from seqjax.training.devices import DeviceConfig, on_device

_WORDS_DRAWN_BY_DEFAULT = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject(DeviceConfig):
    workdir: str | None = setting(None, "The run to analyse.", excludes=("vectors",))
    vectors: str | None = setting(
        None, "A GloVe or word2vec text file, in place of --workdir.", is_path=True, excludes=("workdir",)
    )
    encoding: str = setting("utf-8", "The encoding of the files.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordQuestions(Settings):
    neighbours: tuple[str, ...] = setting(
        (), "Words whose nearest neighbours to list, with commas between.", section=Section.WORDS
    )
    analogy: tuple[str, ...] = setting((), "Three words A,B,C. A is to B as C is to what?")
    analogies: str | None = setting(None, "A file of `a b c d` questions to score.", is_path=True)
    count: int = setting(10, "Words in each answer.", at_least=1)
    plot: str | None = setting(
        None, f"Plot words on their first two principal components (PCA) in {PICTURE_FILE}.", is_path=True
    )
    words: tuple[str, ...] = setting(
        (),
        f"The words to draw. Default: those asked about and found, or the first {_WORDS_DRAWN_BY_DEFAULT}.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.analogy) not in (0, 3):
            raise UsageError(
                f"--analogy={','.join(self.analogy)}: expected three words, as in man,king,woman"
            )
        if self.words and not self.plot:
            raise UsageError("--words are for a plot; give --plot=FILE.png")

    @property
    def asked(self) -> bool:
        return bool(self.neighbours or self.analogy or self.analogies or self.plot)


@command("analyze")
def main(subject: Subject, words: WordQuestions, inside: layers.Questions, fresh: RecurrentConfig) -> None:
    """Analyses word vectors or recurrent layers, and prints what it finds as JSON.

    For a run or a vector file: nearest neighbours, analogies and a map of words.
    For a run, or without --workdir for an untrained --cell: gradient flow and gate activations.
    """
    if not (words.asked or inside.asked):
        raise UsageError(
            "give one or more of --neighbours, --analogy, --analogies, --plot, --gradient_flow and --gates"
        )
    if words.asked and not (subject.workdir or subject.vectors):
        raise UsageError("give --workdir or --vectors")
    if inside.asked and subject.vectors:
        raise UsageError("--vectors has no recurrent layers; give --workdir or --cell")
    if fresh != RecurrentConfig() and (subject.workdir or subject.vectors):
        raise UsageError("--cell and its sizes describe a fresh cell; leave out --workdir and --vectors")
    pictures = {"plot": words.plot, "gradient_flow": inside.gradient_flow, "gates": inside.gates}
    for flag, path in pictures.items():
        if path:
            check_picture(path, f"seqjax analyze --{flag}")
    with on_device(subject):
        results = _answer(subject, words) if words.asked else {}
        if inside.asked:
            results |= layers.analyze_layers(subject.workdir or fresh, inside, subject.encoding)
    sys.stdout.write(to_json(results, indent=2))


def _answer(subject: Subject, request: WordQuestions) -> dict[str, Any]:
    if subject.workdir:
        space = VectorSpace.from_run(subject.workdir)
    else:
        space = VectorSpace.from_file(str(subject.vectors), subject.encoding)
    results: dict[str, Any] = {}
    mentioned = [*request.neighbours, *request.analogy]
    if request.neighbours:
        results["neighbours"] = {word: space.neighbours(word, request.count) for word in request.neighbours}
        mentioned += [word for found in results["neighbours"].values() for word in found]
    if request.analogy:
        a, b, c = request.analogy
        results["analogy"] = space.analogy(a, b, c, request.count)
        mentioned += results["analogy"]
    if request.analogies:
        results["analogies"] = space.score_analogies(request.analogies, subject.encoding)
    if request.plot:
        space.plot(request.plot, request.words or mentioned or space.words[:_WORDS_DRAWN_BY_DEFAULT])
        results["plot"] = request.plot
    return results


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
