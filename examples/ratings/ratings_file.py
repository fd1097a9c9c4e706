"""Reads a file of ratings, in any of MovieLens's layouts or as a spreadsheet saves it."""

import csv
import io
import itertools
import math
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

HEADINGS = {"userid": 0, "user": 0, "movieid": 1, "movie": 1, "itemid": 1, "item": 1, "rating": 2}
SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 20
LONGEST_LINE = 100_000
INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
"""A soft hyphen, and the spaces of no width."""
FILE_NAMES = ("ratings.csv", "ratings.dat", "u.data")


class Ratings(NamedTuple):
    users: Tensor
    items: Tensor
    stars: Tensor
    user_ids: list[str]
    """What the file calls user 0, user 1 and so on."""
    item_ids: list[str]


def read_ratings(path: Path) -> Ratings:
    """Users and items are numbered in the order in which they first appear, so their ids may be any text."""
    if path.is_dir():
        path = next(filter(Path.exists, (path / name for name in FILE_NAMES)), path / FILE_NAMES[0])
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Unpack MovieLens' ml-latest-small.zip, and pass --data-dir.")
    try:
        text = read_text(path)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    records = []
    try:
        reader, columns, width = find_table(text, path)
        last_line = reader.line_num
        for row in reader:
            refuse_swallowed_rows(row, last_line + 1, reader.dialect.delimiter, columns)
            last_line = reader.line_num
            cells = [" ".join(cell.split()) for cell in row]  # a no-break space is a space
            if not any(cells):
                continue
            user, item, rating = (cells[column] if column < len(cells) else "" for column in columns)
            stars = number(rating)
            if any(cells[width:]):
                raise csv.Error(f"line {reader.line_num} has more cells than the heading; is a decimal comma unquoted?")
            if not (user and item and math.isfinite(stars)):
                raise csv.Error(
                    f"line {reader.line_num} needs a user, an item and a numeric rating, but is {row!r:.80}"
                )
            records.append((users.setdefault(user, len(users)), items.setdefault(item, len(items)), stars))
    except csv.Error as error:
        raise ValueError(f"{path}: {error}. Correct or delete that line.") from None
    if len(records) < 5:
        raise ValueError(f"{path} has {len(records)} ratings, too few to hold a fifth out.")
    return Ratings(*map(torch.tensor, zip(*records, strict=True)), list(users), list(items))


def read_text(path: Path) -> str:
    """With one spelling for each accented letter, so that names which look the same are the same."""
    lines = []
    with path.open(encoding="utf-8-sig") as file:
        for line in iter(lambda: file.readline(LONGEST_LINE + 1), ""):
            if len(line) > LONGEST_LINE:
                raise ValueError(f"line {len(lines) + 1} of {path} has over {LONGEST_LINE:,} characters. Shorten it.")
            lines.append(line)
    return unicodedata.normalize("NFC", INVISIBLE.sub("", "".join(lines)))


def refuse_swallowed_rows(row: list[str], first_line: int, separator: str, columns: list[int]) -> None:
    """A quotation mark that is never closed makes one cell of the lines that follow."""
    for line in (line for cell in row for line in cell.split("\n")[1:]):
        cells = line.split(separator)
        if len(cells) > max(columns) and math.isfinite(number(cells[columns[2]])):
            raise csv.Error(f"line {first_line} opens a quotation mark and does not close it")


def find_table(text: str, path: Path) -> tuple:
    """A reader just past the heading, the columns of user, item and rating, and the number of columns."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for row in itertools.islice(filter(any, reader), MOST_TITLE_LINES):
            roles = [HEADINGS.get("".join(filter(str.isalpha, cell.lower()))) for cell in row]
            if all(role in roles for role in range(3)):
                if any(roles.count(role) > 1 for role in range(3)):
                    raise ValueError(f"{path} has two columns for the user, the item or the rating: {row}. Keep one.")
                return (
                    reader,
                    [roles.index(role) for role in range(3)],
                    max(place for place, cell in enumerate(row, 1) if cell),
                )
    for separator in ("::", "\t"):  # the older layouts: user, item, rating and time, with no heading
        first = text.lstrip().partition("\n")[0].rstrip().split(separator)
        if (
            len(first) == 4
            and all(math.isfinite(number(cell)) for cell in first)
            and number(first[2]) <= 5 < number(first[3])
        ):
            return csv.reader(io.StringIO(text.replace(separator, "\t")), delimiter="\t"), [0, 1, 2], 4
    raise ValueError(
        f"{path} has no heading with the columns userId, movieId and rating, separated by commas, semicolons "
        f"or tabs. It begins {text[:50]!r}. Add that line, and save it as 'CSV UTF-8'."
    )


def number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
