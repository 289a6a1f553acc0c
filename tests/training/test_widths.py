"""The search for a width, against trying every one."""

import math

import numpy as np
import pytest

from seqjax.training.widths import Search

WIDEST = 1200


def lstm(h):
    return [(70, 48), (48, 4 * h), (h, 4 * h), (4 * h,), (h, 70)]


def only(accepts, error=ValueError):
    def shapes(h):
        if not accepts(h):
            raise error(f"not {h}")
        return lstm(h)

    return shapes


MODELS = {
    "quadratic": lstm,
    "linear": lambda h: [(3, h)],
    "cubic": lambda h: [(h, h, h)],
    "in steps": lambda h: lstm(-(-h // 32) * 32),
    "with a floor": lambda h: lstm(max(h, 300)),
    "tied": lambda h: [(50, 64), (64, 2 * h), *[(h, 64)] * (h != 64)],
    "tied, both ways": lambda h: [(50, 100), (100, 2 * h), (h, 2 * h), *[(2 * h, 100)] * (h != 50)],
    "ragged": lambda h: [(h, 101), (h % 2 * 350,)],
    "even": only(lambda h: h % 2 == 0, AssertionError),
    "odd": only(lambda h: h % 2),
    "heads": only(lambda h: h % 12 == 0, TypeError),
    "sevens": only(lambda h: h % 7 == 0),
    "powers": only(lambda h: h & (h - 1) == 0),
    "a range": only(lambda h: 20 <= h <= 500),
    "one": only(lambda h: h == 100),
}


@pytest.mark.parametrize("shapes", MODELS.values(), ids=MODELS)
def test_no_width_comes_nearer(shapes):
    counts = {}
    for width in range(1, WIDEST + 1):
        try:
            counts[width] = sum(map(math.prod, shapes(width)))
        except (ValueError, AssertionError, TypeError):
            continue
    targets = np.geomspace(min(counts.values()) / 2, 2 * max(counts.values()), 20).astype(int).tolist()
    for target in targets + [counts[width] + 1 for width in (50, 64) if width in counts]:
        expected = min(counts, key=lambda width: (abs(counts[width] - target), width))
        assert Search(shapes, target, WIDEST).nearest([64]) == expected, target


@pytest.mark.parametrize("target", [5000, 300_000, 10**7, 10**9])
def test_few_widths_are_counted(target):
    search = Search(lstm, target, 16_384)
    search.nearest([64])
    assert len(search.counts) <= 9


def test_an_error_that_every_width_raises_is_not_hidden():
    with pytest.raises(AssertionError, match="not 64"):
        Search(only(lambda h: False, AssertionError), 1000, WIDEST).nearest([64])


def test_another_kind_of_error_is_no_refusal():
    with pytest.raises(KeyError):
        Search(only(lambda h: h % 64 == 0, KeyError), 30_000, WIDEST).nearest([64])
