import re
from urllib.parse import urlsplit

from seqjax.data.datasets.corpora import CORPORA
from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.datasets.sequence_sets import PARALLEL_SETS, SERIES_SETS, TAGGED_SETS

FILES = [
    file
    for sets in (CORPORA, LABELLED_SETS, TAGGED_SETS, SERIES_SETS, PARALLEL_SETS)
    for named in sets.values()
    for files in named.files.values()
    for file in files
]

# No commit is confirmed to hold these, and a wrong one would break the download.
ON_A_BRANCH = {"conll2000/train.txt", "conll2000/test.txt", "dna_splice/splice.data", "sst2/stsa.binary.test"}


def test_every_address_is_https():
    assert [file.url for file in FILES if urlsplit(file.url).scheme != "https"] == []


def test_github_addresses_name_a_commit():
    pinned = re.compile(r"https://raw\.githubusercontent\.com/[^/]+/[^/]+/[0-9a-f]{40}/.+")
    unpinned = {file.path for file in FILES if "github" in file.url and not pinned.fullmatch(file.url)}
    assert unpinned == ON_A_BRANCH
