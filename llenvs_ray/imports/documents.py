"""Finds and reads files in Harbor's trajectory format (ATIF), and the trial results that lie beside them."""

import json
from collections.abc import Iterator
from pathlib import Path

from harbor.models.trajectories import Trajectory
from harbor.models.trial.result import TrialResult
from pydantic import BaseModel, ValidationError

from llenvs_ray.core.errors import JobError

MAX_BYTES = 512 * 2**20


def find_trajectory_files(source: Path) -> list[Path]:
    """List the trajectory files under `source`.

    In the folder of a Harbor job or trial, this is each trial's trajectory file, even if it is missing. In any other
    folder, it is every JSON file.
    """
    if not source.exists():
        raise JobError(f"There is no {source}. Name the folder of a `harbor run`, or ATIF files.")
    if not source.is_dir():
        return [source]
    for depth in ("", "*/", "*/*/"):
        if trials := sorted(source.glob(f"{depth}trial.log")):
            return [log.parent / "agent" / "trajectory.json" for log in trials]
    if not (files := sorted(source.rglob("*.json"))):
        raise JobError(f"{source} holds neither Harbor trials nor JSON files.")
    return files


def read_documents(file: Path) -> Iterator[Trajectory]:
    """Yield the document in `file`, and then each document that continues it."""
    if not file.exists() and (file.parent.parent / "steps").is_dir():
        raise JobError(f"{file.parent.parent} is a trial of several steps, which cannot be imported.")
    seen: set[Path] = set()
    while file not in seen:
        document = _read(file, Trajectory, "ATIF")
        if not seen and (document.agent.extra or {}).get("continuation_index"):
            raise JobError(f"{file} continues another trajectory. Import that one, which includes this file.")
        seen.add(file)
        yield document
        if not document.continued_trajectory_ref:
            return
        file = file.parent / Path(document.continued_trajectory_ref).name
    raise JobError(f"{file} is its own continuation.")


def read_trial_result(file: Path) -> TrialResult | None:
    """Read the result of the Harbor trial to which a trajectory file belongs, if it belongs to one."""
    result = file.parent.parent / "result.json"
    return _read(result, TrialResult, "a trial's result") if file.parent.name == "agent" and result.exists() else None


def _read[T: BaseModel](file: Path, model: type[T], description: str) -> T:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise JobError(f"{file} is over {MAX_BYTES >> 20} MiB, the limit for one file.")
        # A lone surrogate is valid in JSON, but can be neither run nor stored, so it is replaced.
        text = json.dumps(json.loads(file.read_bytes()), ensure_ascii=False)
        return model.model_validate_json(text.encode(errors="replace"))
    except OSError as error:
        raise JobError(f"Cannot read {file}: {error.strerror}.") from None
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc'])) or 'the whole'}: {e['msg']}" for e in error.errors()[:3])
        raise JobError(f"{file} is not {description}: {'; '.join(problems):.600}.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{file} is not JSON: {error}.") from None
