"""Writes a file pair of the M4 competition in long format, as train.csv and test.csv.

python launch/m4_to_table.py Hourly-train.csv Hourly-test.csv m4_hourly
"""

import sys
from pathlib import Path

import pandas as pd


def main(train: str, test: str, folder: str) -> None:
    wide = {"train": pd.read_csv(train, index_col=0), "test": pd.read_csv(test, index_col=0)}
    Path(folder).mkdir(exist_ok=True)
    for split, table in wide.items():
        rows = table.set_axis(range(1, table.shape[1] + 1), axis="columns").stack().dropna()
        rows = rows.rename_axis(["id", "step"]).rename("value").reset_index()
        if split == "test":  # Its steps go on from each series' last.
            rows["step"] += rows["id"].map(wide["train"].count(axis="columns"))
        rows.to_csv(Path(folder, f"{split}.csv"), index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
