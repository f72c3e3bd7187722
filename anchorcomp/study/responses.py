"""The response files that raters return: validation, and which of a rater's stored responses counts."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anchorcomp.study.key import Study, get_private_directory
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import compute_digest

FORMAT = "anchorcomp study answers"
VERSION = 1
MAX_BYTES = 1 << 20
MAX_NAME_LENGTH = 80
FIRST, SECOND, TIE, NO_HORIZON = "a", "b", "tie", "none"
COMPLETE, PARTIAL, REPEATED, FOREIGN, DAMAGED = "complete", "partial", "repeated", "foreign", "damaged"
_QUESTIONS_PER_PAIR = 4
_FIELD_TYPES = {"study": str, "rater": str, "name": str, "revision": int, "answers": list}


class InvalidResponseError(UserError):
    """A file that is not a usable response. `status` is FOREIGN or DAMAGED."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Answer:
    """The answers for one pair, whose images are FIRST and SECOND in the key. None means unanswered."""

    pair: int
    left: str
    horizons: list[float | str | None]
    better: str | None
    follows: str | None


@dataclass(frozen=True)
class Response:
    study: str
    rater: str  # a random id that the page creates at the start
    name: str
    revision: int  # the number of the rater's changes, which orders their saves without a clock
    answers: list[Answer]

    @property
    def answered_count(self) -> int:
        values = (value for a in self.answers for value in (*a.horizons, a.better, a.follows))
        return sum(value is not None for value in values)

    @property
    def question_count(self) -> int:
        return _QUESTIONS_PER_PAIR * len(self.answers)

    @property
    def pseudonym(self) -> str:
        """The rater's identifier in the report, which must not contain `name`."""
        return compute_digest(self.rater)[:6]

    @property
    def file_name(self) -> str:
        """The name of its stored copy: a digest of the content, independent of the file's encoding."""
        return f"{compute_digest(self)}.json"


type StoredResponses = dict[Path, Response | InvalidResponseError]


def get_responses_directory(output_directory: Path, study_id: str) -> Path:
    return get_private_directory(output_directory, study_id) / "answers"


def read_response(path: Path, studies: dict[str, Study]) -> Response | InvalidResponseError:
    """Return the response in `path`, or the error if no page of `studies` could have written the file."""
    try:
        return _parse_response(_read_content(path), studies)
    except InvalidResponseError as error:
        return error


def read_stored_responses(output_directory: Path, study: Study) -> StoredResponses:
    paths = sorted(get_responses_directory(output_directory, study.id).glob("[!.]*"))
    return {path: read_response(path, {study.id: study}) for path in paths}


def select_latest_responses(stored: StoredResponses) -> dict[Path, Response]:
    """Return each rater's response with the highest revision."""
    valid = [(path, response) for path, response in stored.items() if isinstance(response, Response)]
    valid.sort(key=lambda item: item[1].revision)
    return dict({response.rater: (path, response) for path, response in valid}.values())


def describe_response(path: Path, stored: StoredResponses) -> tuple[str, str]:
    """Return the status of the stored file `path`, and a message that explains it."""
    response, latest = stored[path], select_latest_responses(stored)
    if isinstance(response, InvalidResponseError):
        return response.status, str(response)
    if path not in latest:
        return REPEATED, "This rater saved again later, and only the last save counts."
    same_name_count = sum(other.name.casefold() == response.name.casefold() for other in latest.values())
    note = (
        f" {same_name_count} raters have this name; if they are one person, delete all but one file."
        if same_name_count > 1
        else ""
    )
    answered, total = response.answered_count, response.question_count
    if answered < total:
        return PARTIAL, f"{answered} of {total} questions are answered, and those count.{note}"
    return COMPLETE, f"All {total} answers count.{note}"


def _read_content(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidResponseError(DAMAGED, f"It cannot be read ({error.strerror}).") from error
    if data.startswith(b"PK"):
        raise InvalidResponseError(
            FOREIGN, "It is an archive or an office document. If it contains answers, extract them."
        )
    if data.lstrip().lower().startswith(b"<!doctype html"):
        raise InvalidResponseError(FOREIGN, 'It is a web page. Ask for the file that "Save answers" writes.')
    if len(data) > MAX_BYTES:
        raise InvalidResponseError(FOREIGN, f"It exceeds the {MAX_BYTES >> 20} MB limit for an answer file.")
    _require_intact(bool(data.strip()), "It is empty")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        _require_intact(FORMAT.encode() not in data, f"It is truncated or modified ({error})")
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InvalidResponseError(FOREIGN, "It is not an answer file.")
    return content


def _parse_response(content: dict[str, Any], studies: dict[str, Study]) -> Response:
    if content.get("version") != VERSION:
        raise InvalidResponseError(
            FOREIGN,
            f"It has format version {content.get('version')!r:.20}, and this release reads version "
            f"{VERSION}. Upgrade anchorcomp if a newer release wrote its page.",
        )
    for key, expected_type in _FIELD_TYPES.items():
        _require_intact(type(content.get(key)) is expected_type, f'"{key}" is missing or of the wrong type')
    if content["study"] not in studies:
        raise InvalidResponseError(
            FOREIGN,
            f"It answers study {content['study']!r:.40}, which has no key in this experiment. "
            "Merge it into the experiment that wrote that study.",
        )
    answers = [_parse_answer(entry, number) for number, entry in enumerate(content["answers"], 1)]
    pair_count = len(studies[content["study"]].pairs)
    _require_intact(
        sorted(answer.pair for answer in answers) == list(range(pair_count)),
        f"It does not list {pair_count} pairs once each",
    )
    name = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", content["name"][:MAX_NAME_LENGTH])
    return Response(content["study"], content["rater"], " ".join(name.split()), content["revision"], answers)


def _parse_answer(entry: Any, number: int) -> Answer:
    problem = f'Entry {number} of "answers" is invalid'
    _require_intact(isinstance(entry, dict) and entry.keys() == Answer.__dataclass_fields__.keys(), problem)
    answer = Answer(**entry)
    _require_intact(
        type(answer.pair) is int
        and answer.left in (FIRST, SECOND)
        and all(choice in (FIRST, SECOND, TIE, None) for choice in (answer.better, answer.follows))
        and isinstance(answer.horizons, list)
        and len(answer.horizons) == 2
        and all(map(_is_valid_horizon, answer.horizons)),
        problem,
    )
    return answer


def _is_valid_horizon(value: Any) -> bool:
    return value in (NO_HORIZON, None) or (type(value) in (int, float) and 0 <= value <= 1)


def _require_intact(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidResponseError(DAMAGED, f"{problem}. Ask the rater to open the page and save again.")
