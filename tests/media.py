"""Made-up recordings, pictures and stories, and small runs on them."""

import random

import numpy as np
import pandas as pd
import soundfile
from PIL import Image

TINY = {
    "hidden_size": 16,
    "batch_size": 8,
    "learning_rate": 0.01,
    "eval_every": 1000,
    "checkpoint_every": 1000,
}
HERTZ = {"do": 300, "re": 700, "mí": 1400, "fa": 2600}
COLOURS = {"red": (220, 20, 20), "green": (20, 180, 20), "blue": (20, 20, 220)}
PEOPLE, PLACES = ("Ada", "Bea", "Cem"), ("hall", "garden", "café")


def tones(words, rate=16_000, seed=0):
    """Each word is a tone of 0.12 seconds, and then as long a pause. The noise is the same at every rate."""
    times = np.arange(round(0.24 * len(words) * rate)) / rate
    index, since = np.divmod(times, 0.24)
    hertz = np.array([HERTZ[word] for word in words])[index.astype(int)]
    sound = np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * np.minimum(since / 0.12, 1)) ** 2
    hums = np.random.default_rng(seed).uniform(50, 3500, (20, 1))
    return 0.3 * sound + 0.001 * np.sin(2 * np.pi * hums * times[None]).sum(0)


def recordings(folder, count, seed=0, name="speech"):
    """Writes the files and their table, and returns its path."""
    rng, rows = random.Random(seed), []
    (folder / name).mkdir(exist_ok=True)
    for number in range(count):
        words = rng.choices(list(HERTZ), k=rng.randint(1, 4))
        soundfile.write(folder / name / f"{number}.flac", tones(words, 8000, [seed, number]), 8000)
        rows.append({"audio": f"{name}/{number}.flac", "text": " ".join(words)})
    return table(folder / f"{name}.csv", rows)


def square(colour, side, rng):
    pixels = np.full((16, 16, 3), 235, np.uint8)
    top, left = rng.randrange(11), rng.randrange(3) + 9 * (side == "right")
    pixels[top : top + 5, left : left + 5] = np.add(COLOURS[colour], [rng.randrange(20) for _ in "rgb"])
    return Image.fromarray(pixels)


def pictures(folder, count, seed=0, name="pictures"):
    """One table has two captions for each picture, and two questions."""
    rng, rows = random.Random(seed), []
    (folder / name).mkdir(exist_ok=True)
    for number in range(count):
        colour, side, image = rng.choice(list(COLOURS)), rng.choice(["left", "right"]), f"{name}/{number}.png"
        square(colour, side, rng).save(folder / image)
        rows += [
            (image, f"a {colour} square on the {side}", "What colour is it?", colour),
            (image, f"a {colour} square is on the {side}", "Which side?", side),
        ]
    return table(
        folder / f"{name}.csv", pd.DataFrame(rows, columns=["image", "caption", "question", "answer"])
    )


def stories(count, seed=0):
    """The answer is in the last sentence that names the person."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        moves = [(rng.choice(PEOPLE), rng.choice(PLACES)) for _ in range(rng.randint(2, 5))]
        person, context = (
            rng.choice(moves)[0],
            " ".join(f"{who} went to the {where}." for who, where in moves),
        )
        rows.append({"context": context, "question": f"Where is {person}?", "answer": dict(moves)[person]})
    return rows


def table(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def write_all(folder, count):
    recordings(folder, count)
    pictures(folder, count)
    table(folder / "stories.csv", stories(2 * count))


def flags(**settings):
    return [f"--{name}={value}" for name, value in (TINY | settings).items()]
