"""The settings that say how to read a file of rows."""

import dataclasses

from seqjax.settings import Section, Settings, setting


# Rows are compared by content on a resume, so what only describes a file may change.
@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTable(Settings):
    encoding: str = setting(
        "utf-8", "The encoding of the files.", defines_result=False, section=Section.FILES
    )
    header: bool | None = setting(
        None,
        "Whether a table names its columns. With --noheader they are named 0, 1, and so on.",
        defines_result=False,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFormat(TextTable):
    """What may differ from one table to the next."""

    decimal: str | None = setting(
        None,
        "The decimal separator. Default: either, wherever that is unambiguous.",
        choices=(".", ","),
        defines_result=False,
        section=Section.FILES,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileFormat(TableFormat):
    """The same, for files of texts and their labels or translations."""

    format: str | None = setting(
        None,
        "Separated fields, JSON Lines, `label text` lines or one text a line. Default: seen from the file.",
        choices=("table", "jsonl", "labelled_lines", "lines"),
        defines_result=False,
        section=Section.FILES,
    )
    text_column: str | None = setting(
        None,
        "The column, or the array of a .npz file, that holds the sequences or sources. "
        "Default: the run's own, or one named text or source, or the other of two.",
        defines_result=False,
    )
    label_column: str | None = setting(
        None,
        "The column that holds the labels, tags or translations. "
        "Default: the run's own, or one named label or target, or the other of two.",
        defines_result=False,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagFormat(TextTable):
    """What may differ from one file of tagged sentences to the next."""

    text_column: str | None = setting(
        None,
        "The tokens' column: a name, or a position from 0. Default: one named word or token, or the first.",
        defines_result=False,
        section=Section.FILES,
    )
    label_column: str | None = setting(
        None,
        "The tags' column: a name, such as CoNLL-U's xpos, or a position from 0. "
        "Default: upos, one named tag or label, or the last.",
        defines_result=False,
    )
    comments: bool | None = setting(
        None,
        "Whether lines above a sentence that start with #, //, %, ; or < are comments. "
        "Default: those with # that cannot be words.",
        defines_result=False,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowSettings(FileFormat):
    """A file's format, and what a model takes from each row."""

    numeric_columns: tuple[str, ...] = setting(
        (), "Columns of numeric features that the model sees beside the text.", section=Section.DATA
    )
    category_columns: tuple[str, ...] = setting(
        (), "Columns of categorical features that the model sees beside the text."
    )
    label_delimiter: str | None = setting(
        None, "Only the part of each label before this counts: with a colon, LOC:city is LOC."
    )
    regression: bool = setting(False, "Learn a number for each row, and not a class.")

    def coarse_label(self, label: str) -> str:
        return label.partition(self.label_delimiter)[0].strip() if self.label_delimiter else label
