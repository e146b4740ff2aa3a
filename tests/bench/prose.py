"""Real text that is not repeated, from Debian's packages."""

import gettext
import gzip
import re
from pathlib import Path


def prose() -> str:
    """About 40 MB of varied English: two dictionaries, and Python's and Perl's manuals."""
    manuals = [
        *sorted(Path("/usr/share/doc/python3/html/_sources").rglob("*.txt")),
        *sorted(Path("/usr/share/perl").glob("*.*.*/pod/*.pod")),
    ]
    foldoc, gcide = (
        gzip.decompress(Path(f"/usr/share/dictd/{name}.dict.dz").read_bytes()) for name in ("foldoc", "gcide")
    )
    text = b"".join([foldoc, *(path.read_bytes() for path in manuals), gcide[:14_000_000]]).decode(errors="ignore")
    assert len(text) > 30_000_000
    return text.replace("\r", "")


def wit() -> str:
    """About 3 MB that shares nothing with prose(): the fortunes, and The Devil's Dictionary. Backspaces underline."""
    files = [path for path in sorted(Path("/usr/share/games/fortunes").iterdir()) if path.is_file() and not path.suffix]
    fortunes = "%\n".join(path.read_text(errors="ignore") for path in files).replace("\n%\n", "\n\n")
    devil = gzip.decompress(Path("/usr/share/dictd/devil.dict.dz").read_bytes()).decode(errors="ignore")
    return re.sub(".\b", "", fortunes) + devil


def manual_in(language: str) -> str:
    """The man pages in a language: "ru" has about 5 MB, "zh_CN" 6 and "ja" 13."""
    pages = sorted(Path("/usr/share/man", language).glob("man*/*.gz"))
    texts = (gzip.decompress(page.read_bytes()) for page in pages if not page.is_symlink())
    return b"".join(texts).decode(errors="ignore").replace("\r", "")


def names_in_every_script() -> str:
    """The names of countries and languages, in over a hundred languages."""
    names = []
    for path in sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/iso_[36][13][69]*-[12].mo")):
        if not path.is_symlink():
            with path.open("rb") as file:
                names.append(", ".join(gettext.GNUTranslations(file)._catalog.values()))
    return "\n\n".join(names)


def many_scripts() -> str:
    """Over 30 MB: English, Russian, Chinese, Japanese, and a little of most other scripts."""
    parts = [prose()[6_000_000:14_000_000], *map(manual_in, ("ru", "zh_CN", "ja")), names_in_every_script()]
    text = "\n\n".join(parts)
    assert len(text.encode()) > 30_000_000
    return text


def documents_of(text: str) -> list[str]:
    """Lines, joined into documents of a web page's size."""
    return re.findall(r"(?s).{1,4000}(?:.{0,4000}?\n|.{0,4000})", text)
