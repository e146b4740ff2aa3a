"""About 40 MB of varied English that is not repeated: Debian's dictionaries, and Python's and Perl's manuals."""

import gzip
from pathlib import Path


def prose() -> str:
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
