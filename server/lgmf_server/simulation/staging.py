"""Write a run's results to a staging directory, and publish them only if the run succeeds."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import StoredFile

MANIFEST_NAME = ".lgmf-results.json"


class ResultsManifest(StoredFile):
    """The files that a run wrote. The next run removes only these, and none of the user's."""

    description = "a list of results"
    remedy = "Delete it."

    files: set[str]


def find_unused_directory(name: str) -> Path:
    """Return the first of `name`, `name-2`, ... that does not exist."""
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, candidates) if not path.exists())


@contextmanager
def stage_results(output_directory: Path, *, append: bool = False) -> Iterator[Path]:
    """Yield a staging directory, whose files move to `output_directory` if the block succeeds.

    Args:
        output_directory: The destination. It is created if needed.
        append: Whether to keep the previous run's files. By default they are removed, so that they
            cannot be mistaken for this run's.

    Raises:
        LgmfError: If `output_directory` or one of its parents is a file.
    """
    absolute_path, manifest_path = output_directory.absolute(), output_directory / MANIFEST_NAME
    ancestor = next(path for path in (absolute_path, *absolute_path.parents) if path.exists())
    if not ancestor.is_dir():
        raise LgmfError(f"{ancestor} is a file, so it cannot hold results. Give --out a directory.")
    previous_files = _list_files(output_directory, "sites/*/predictions.csv")
    if manifest_path.exists():
        listed_files = ResultsManifest.read(manifest_path).files
        previous_files |= listed_files & _list_files(output_directory, "**/*")
    with tempfile.TemporaryDirectory(prefix=".lgmf-", dir=ancestor) as staging_directory:
        yield Path(staging_directory)
        new_files = _list_files(Path(staging_directory), "**/*")
        for name in new_files:
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            Path(staging_directory, name).replace(output_directory / name)
        for name in () if append else previous_files - new_files:
            (output_directory / name).unlink(missing_ok=True)
        manifest = ResultsManifest(files=new_files | previous_files if append else new_files)
        manifest.write(manifest_path)


def _list_files(directory: Path, pattern: str) -> set[str]:
    return {
        path.relative_to(directory).as_posix() for path in directory.glob(pattern) if path.is_file()
    }
