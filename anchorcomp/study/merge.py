"""`study merge`: copies returned response files into the experiment and reports the status of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from anchorcomp.study.key import read_studies
from anchorcomp.study.responses import (
    COMPLETE,
    PARTIAL,
    REPEATED,
    InvalidResponseError,
    Response,
    describe_response,
    get_responses_directory,
    read_response,
    read_stored_responses,
)
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import atomic_write

MAX_FILES = 1000


@dataclass(frozen=True)
class MergeResult:
    path: Path
    status: str
    message: str
    is_accepted: bool  # whether `path` is a valid input file of this merge


def merge_responses(output_directory: Path, paths: Sequence[Path]) -> list[MergeResult]:
    """Copy the responses among `paths`, which are files or directories, and modify none of them.

    The results cover every input file, then the stored files that do not count.
    """
    studies = read_studies(output_directory)
    require(
        bool(studies),
        f"{output_directory} has no study. Set out= to the experiment of `anchorcomp study write`.",
    )
    files = list(islice(_iter_files(paths), MAX_FILES + 1))
    require(
        len(files) <= MAX_FILES,
        f"The paths contain over {MAX_FILES:,} files. Name a directory that contains only answer files.",
    )

    def get_copy_path(response: Response) -> Path:
        return get_responses_directory(output_directory, response.study) / response.file_name

    merged_before = {
        path
        for study in studies.values()
        for path, response in read_stored_responses(output_directory, study).items()
        if isinstance(response, Response)  # a damaged copy is written again
    }
    responses = [(path, read_response(path, studies)) for path in files]
    first_sources: dict[Path, Path] = {}
    for path, response in responses:
        if isinstance(response, Response):
            first_sources.setdefault(get_copy_path(response), path)
    for copy_path in first_sources.keys() - merged_before:
        with atomic_write(copy_path) as temporary_path:
            temporary_path.write_bytes(first_sources[copy_path].read_bytes())

    stored = {name: read_stored_responses(output_directory, study) for name, study in studies.items()}
    results = []
    for path, response in responses:
        if isinstance(response, InvalidResponseError):
            results.append(MergeResult(path, response.status, str(response), is_accepted=False))
            continue
        copy_path = get_copy_path(response)
        status, message = describe_response(copy_path, stored[response.study])
        if first_sources[copy_path] != path:
            status, message = REPEATED, f"It is the same as {first_sources[copy_path]}, and counts once."
        elif copy_path in merged_before:
            status, message = REPEATED, f"It was merged before. {message}"
        results.append(MergeResult(path, status, _describe_sender(response) + message, is_accepted=True))
    for study_responses in stored.values():
        for path, response in study_responses.items():
            status, message = describe_response(path, study_responses)
            if path not in first_sources and status not in (COMPLETE, PARTIAL):
                results.append(MergeResult(path, status, _describe_sender(response) + message, False))
    return results


def _describe_sender(response: Response | InvalidResponseError) -> str:
    return f"From {response.name} (rater {response.pseudonym}). " if isinstance(response, Response) else ""


def _iter_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_file():
            yield path
            continue
        require(path.is_dir(), f"{path} does not exist. Name answer files or their directory.")
        files = sorted(islice((file for file in path.rglob("[!.]*") if file.is_file()), MAX_FILES + 1))
        require(bool(files), f"{path} contains no files.")
        yield from files
