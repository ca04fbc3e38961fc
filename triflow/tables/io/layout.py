"""What a user can say about how a file is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from triflow import checks

# The separators that need no option. Commas come last, since numbers and text are full of them.
SEPARATORS = "\t;|,"


@dataclass(frozen=True)
class Layout:
    """The commands' options of the same names. What is None is read off the file."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    skip_rows: int = 0
    skip_after_header: int = 0
    missing: Sequence[str] = ()
    date_format: str | None = None
    last_year: int | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"--separator must be one character, or tab, not {self.separator!r}")
        if self.decimal is not None:
            checks.check_choice(self.decimal, "--decimal", (".", ","))
        if self.thousands and self.thousands == self.decimal:
            raise ValueError("--thousands and --decimal must differ")
        if isinstance(self.missing, str):
            raise TypeError(f"missing must list words, such as [{self.missing!r}]")
        checks.check_count(self.skip_rows, "--skip-rows")
        checks.check_count(self.skip_after_header, "--skip-after-header")
