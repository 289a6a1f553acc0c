"""Named data sets for tagging, forecasting and translation."""

from seqjax.data.datasets.downloads import NamedSet, RemoteFile, github_url


def _file(folder: str, repository: str, revision: str, path: str, sha256: str) -> RemoteFile:
    name = path.rpartition("/")[2]
    return RemoteFile(f"{folder}/{name}", github_url(repository, revision, path), sha256)


def _ewt(split: str, sha256: str) -> list[RemoteFile]:
    commit = "4c89b5833a70aa5ed3a00bad2f23f57992cc7df8"  # release 2.16
    path = f"en_ewt-ud-{split}.conllu"
    return [_file("ud_ewt", "UniversalDependencies/UD_English-EWT", commit, path, sha256)]


def _conll2000(split: str, sha256: str) -> list[RemoteFile]:
    return [_file("conll2000", "teropa/nlp", "master", f"resources/corpora/conll2000/{split}.txt", sha256)]


def _multi30k(split: str, german: str, english: str) -> list[RemoteFile]:
    commit = "7bee46bc74186b4b6254603143610f730d40bf66"
    return [
        _file("multi30k", "multi30k/dataset", commit, f"data/task1/tok/{split}.lc.norm.tok.{language}", sha)
        for language, sha in (("de", german), ("en", english))
    ]


def _ett(name: str, sha256: str) -> list[RemoteFile]:
    commit = "1d16c8f4f943005d613b5bc962e9eeb06058cf07"
    return [_file("ett", "zhouhaoyi/ETDataset", commit, f"ETT-small/{name}", sha256)]


def _series(folder: str, name: str, sha256: str) -> NamedSet:
    commit = "d20fcb6402ae34e653d4513b00f39257bb37ed7f"
    return NamedSet({"train": [_file(folder, "jbrownlee/Datasets", commit, name, sha256)]})


TAGGED_SETS = {
    "ud_ewt": NamedSet(
        {
            "train": _ewt("train", "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b"),
            "valid": _ewt("dev", "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6"),
            "test": _ewt("test", "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd"),
        }
    ),
    "conll2000": NamedSet(
        {
            "train": _conll2000("train", "82033cd7a72b209923a98007793e8f9de3abc1c8b79d646c50648eb949b87cea"),
            "test": _conll2000("test", "73b7b1e565fa75a1e22fe52ecdf41b6624d6f59dacb591d44252bf4d692b1628"),
        }
    ),
}

SERIES_SETS = {
    "etth1": NamedSet(
        {"train": _ett("ETTh1.csv", "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066")},
        {"split": (8640, 2880, 2880)},
    ),
    "airline": _series(
        "airline",
        "airline-passengers.csv",
        "8cb51be753a718d9be5d76d7e238cc224792754676adc21faa59e954b0201621",
    ),
    "melbourne_temperature": _series(
        "melbourne_temperature",
        "daily-min-temperatures.csv",
        "8b9de63ed6789492bf497625e7f9beb96a63d367b4b0a21754006f749fa5e5da",
    ),
    "sunspots": _series(
        "sunspots", "monthly-sunspots.csv", "c4ec8cc57d9f6fb6ecdb3e1f37f25b6f4badd5124c55931052b0cd2fc3bc71f3"
    ),
}

PARALLEL_SETS = {
    "multi30k": NamedSet(
        {
            "train": _multi30k(
                "train",
                "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
                "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
            ),
            "valid": _multi30k(
                "val",
                "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
                "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
            ),
            "test": _multi30k(
                "test_2016_flickr",
                "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
                "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
            ),
        },
        {"bleu_tokenizer": "none"},
    )
}
