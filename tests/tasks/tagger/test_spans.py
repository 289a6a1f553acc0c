import itertools

import pytest

from seqjax.data.text.spans import are_span_tags, find_spans, span_scores


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-NP I-NP O B-VP", {(0, 2, "NP"), (3, 4, "VP")}),
        ("I-NP I-NP B-NP I-VP O I-NP", {(0, 2, "NP"), (2, 3, "NP"), (3, 4, "VP"), (5, 6, "NP")}),
        ("S-A B-A E-A I-A U-A B-A L-A", {(0, 1, "A"), (1, 3, "A"), (3, 4, "A"), (4, 5, "A"), (5, 7, "A")}),
        ("B-A M-A E-A S-A W-A O B-A M-A M-A E-A", {(0, 3, "A"), (3, 4, "A"), (4, 5, "A"), (6, 10, "A")}),
        ("B I O I", {(0, 2, ""), (3, 4, "")}),
        ("B-creative-work I-creative-work I-creative", {(0, 2, "creative-work"), (2, 3, "creative")}),
        ("O O", set()),
    ],
)
def test_worked_cases(tags, spans):
    assert find_spans(tags.split()) == spans


def test_every_short_sequence_against_the_definition():
    """A span is a longest run of one type that has no B after its first tag."""
    for tags in itertools.product(["O", "B-a", "I-a", "B-b", "I-b"], repeat=4):
        padded = ("O", *tags, "O")
        expected = {
            (start, end, kind)
            for start, end in itertools.combinations(range(5), 2)
            for kind in "ab"
            if tags[start][2:] == kind
            and set(tags[start + 1 : end]) <= {f"I-{kind}"}
            and padded[end + 1] != f"I-{kind}"
            and (tags[start][0] == "B" or padded[start][2:] != kind)
        }
        assert find_spans(tags) == expected, tags


def test_scores_pool_spans_and_none_crosses_a_sentence():
    true, predicted = [["B-a", "I-a"], ["I-a", "O", "B-b"]], [["B-a", "B-a"], ["B-a", "B-b", "B-b"]]
    assert span_scores(true, predicted) == {"span_f1": 0.5, "span_precision": 2 / 5, "span_recall": 2 / 3}


def test_parts_of_speech_are_no_span_tags():
    assert are_span_tags(["O", "B-NP"]) and are_span_tags(["B", "I"]) and are_span_tags("BMES")
    assert not any(map(are_span_tags, (["IN", "O"], ["S", "O"], ["B-NP", "NOUN"])))
