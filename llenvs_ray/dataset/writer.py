"""A job's open dataset: what earlier runs stored, and the rows of this one on their way to disk."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llenvs_ray.core.allocation import node_name
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError, UnfaithfulRestoreError
from llenvs_ray.core.records import Rollout, SavedState, TaskKey, Turn
from llenvs_ray.dataset import manifest, tables
from llenvs_ray.dataset.folder import REPLAYS, SCREENING, STATUS, UNSTARTED, USAGE, Folder
from llenvs_ray.dataset.source import Source, check_copies
from llenvs_ray.dataset.studies import Studies
from llenvs_ray.dataset.tables import Gathered, Row
from llenvs_ray.policies.conversation import PromptFormat
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.tasks.catalog import Catalog

_FLUSH_SECONDS = (0.5, 60.0)
"""Batches cover a tenth of the run so far, within these bounds: a crash loses little, and files stay few."""
_FLUSH_CHARS = 64 * 2**20
STATUS_SECONDS = 2
_OUTCOME = (
    *("rollout_id", "task_name", "task_checksum", "parent_rollout_id", "state_id", "arm", "rollout_index"),
    *("first_step", "n_steps", "first_action", "reward", "stop_reason", "error", "error_message", "blame"),
    *("restore_method", "restore_faithful", "restore_reason"),
)


class Dataset:
    def __init__(
        self, job: Job, catalog: Catalog, folder: Folder, source: Source | None, retry: Collection[str] | None
    ) -> None:
        self._folder, self._job, self.source = folder, job, source
        self.artifacts = folder.artifacts
        self.tokens = self._stored_tokens = int(folder.read_json(USAGE).get("total_tokens", 0))
        """Those of all runs so far, the attempts that left no rows among them."""
        self.store = SnapshotStore(folder.snapshots, job.snapshots.quota_bytes)
        self._derived: dict[str, Any] = {}
        self._can_derive = False
        """There are new rows, and all that the studies have counted is stored."""
        self.after_flush: list[Callable[[], None]] = []
        """Called once, when the rows so far are durable."""
        self.prefixes, self.first_turns = folder.read_prefixes, folder.read_first_turns
        self._pending, self._pending_chars = _empty_batches(), 0
        self._unstarted: list[Row] = []
        self._unstarted_is_stored, self._status_stored = True, -math.inf
        self._opened = self._flushed = time.monotonic()
        stored = manifest.read_manifest(folder.path) if folder.has_manifest else None
        self._load()
        if stored:
            self._check_continues(catalog, stored)
        self.resumed = bool(self.n_rollouts or self.earlier_states)
        if job.source:
            check_copies(job, folder, self.earlier_states, self.earlier_collections)
            collected = (source.manifest if source else manifest.read_manifest(folder.path)).prompt_formats["collect"]
        else:
            collected = PromptFormat.of(job.policy, job.environment.params)
        folder.prepare(manifest.manifest_text(job, catalog.tasks, collected))
        if source:
            source.copy_to(folder, self.earlier_states, self.earlier_collections)
        self.n_retried = self._take_back_errors(retry)
        if source or self.n_retried:
            self._load()
        self._tidy()

    def reload(self) -> None:
        """Stores what was added, and from then on treats it as an earlier run's."""
        self.flush()
        self._load()
        self._tidy()

    def add_state(self, state: SavedState, turn: Turn | None) -> None:
        """`turn` led to the state. Step 0 has none."""
        self._queue("states", tables.state_row(state), state.step - 1, [turn] if turn else [])
        self.studies.add_state(state)

    def add_rollout(self, rollout: Rollout) -> None:
        row = tables.rollout_row(rollout)
        self._queue("rollouts", row, rollout.first_step, rollout.turns)
        self._count_rollout(row)

    def add_unstarted(self, rollouts: Sequence[Rollout]) -> None:
        for row in map(tables.rollout_row, rollouts):
            self._unstarted.append(row)
            self._count_rollout(row)
        self._unstarted_is_stored &= not rollouts

    def screenings(self) -> dict[TaskKey, Row]:
        rows = self._folder.read_json(SCREENING).get("tasks", [])
        return {TaskKey(row.pop("task_name"), row.pop("task_checksum")): row for row in rows}

    def store_screenings(self, findings: dict[TaskKey, Row]) -> None:
        rows = [{"task_name": key.name, "task_checksum": key.checksum, **row} for key, row in findings.items()]
        self._folder.write_json(SCREENING, {"tasks": rows})

    def replays(self) -> Row:
        return self._folder.read_json(REPLAYS)

    def store_replays(self, content: Row) -> None:
        self._folder.write_json(REPLAYS, content)

    def store_status(self, progress: Row, *, now: bool) -> None:
        if now or time.monotonic() - self._status_stored >= STATUS_SECONDS:
            self._status_stored = time.monotonic()
            self._folder.write_json(STATUS, {"updated": time.time(), "host": node_name(), **progress})

    def flush_if_due(self) -> None:
        now, (shortest, longest) = time.monotonic(), _FLUSH_SECONDS
        period = min(max((now - self._opened) / 10, shortest), longest)
        if now - self._flushed >= period:
            self.flush()
        elif self._pending_chars >= _FLUSH_CHARS:
            self._store_batches()  # The derived tables grow with the whole job, so they keep to the period.

    def flush(self) -> None:
        self._flushed = time.monotonic()
        self._store_batches()
        if self._can_derive:
            self._derive()
        if self.tokens != self._stored_tokens:
            self._folder.write_json(USAGE, {"total_tokens": self.tokens})
            self._stored_tokens = self.tokens
        while self.after_flush:
            self.after_flush.pop()()

    def _store_batches(self) -> None:
        # States go first, so that no stored branch lacks its start. Rows leave the queue before they are written:
        # after a failure they are lost with all later ones, and the next run makes them again.
        pending, self._pending, self._pending_chars = self._pending, _empty_batches(), 0
        unstarted_was_stored, self._unstarted_is_stored = self._unstarted_is_stored, True
        if any(rows for rows, _ in pending.values()) or not unstarted_was_stored:
            self._can_derive = False
            for table, (rows, steps) in pending.items():
                self._folder.write_batch(table, rows.whole(), steps.whole())
            if not unstarted_was_stored:
                self._folder.write("rollouts", UNSTARTED, self._unstarted)
            self._can_derive = True

    def _load(self) -> None:
        """Rollouts are only counted, since a job can have more of them than fit in memory."""
        self.studies, self.n_rollouts = Studies(self._job), 0
        self.errors: Counter[str] = Counter()
        """Error rows by cause."""
        self.earlier_states = [tables.state_from(row) for row in self._folder.read("states")]
        self.earlier_collections: set[str] = set()
        self.worked_on = {state.task for state in self.earlier_states}
        for state in sorted(self.earlier_states, key=lambda state: state.step):
            self.studies.add_state(state)
        for row in self._folder.read("rollouts", _OUTCOME):
            self._count_rollout(row)
            if not row["state_id"]:
                self.earlier_collections.add(row["rollout_id"])
                self.worked_on.add(TaskKey(row["task_name"], row["task_checksum"]))

    def _take_back_errors(self, retry: Collection[str] | None) -> int:
        """`retry` has the causes to play again, and is empty for all of them."""
        refused, folder = UnfaithfulRestoreError.code, self._folder
        if refused in self.errors and self._job.branch and self._job.branch.count_unfaithful:
            # They were refused before the job asked to count them.
            retry = [*(retry or ()), refused] if retry is None or retry else retry
        elif refused in self.errors and retry is not None:
            # Such a collection would only be refused again at its last state.
            for row in list(folder.read("rollouts", ("rollout_id", "kind", "error"), only=self.earlier_collections)):
                if row["error"] == refused and _is_retried(self._job, retry, row):
                    folder.take_back_history(row["rollout_id"])
        return 0 if retry is None else folder.take_back(partial(_is_retried, self._job, retry))

    def _tidy(self) -> None:
        self.store.keep_only(
            state.checkpoint.snapshot_id for state in self.earlier_states if state.checkpoint.snapshot_id
        )
        self._derive()

    def _check_continues(self, catalog: Catalog, stored: manifest.Manifest) -> None:
        try:
            manifest.check_continues(self._job, catalog, stored, self.worked_on)
        except JobError:
            if self.n_rollouts or any(state.step for state in self.earlier_states):
                raise
            # No action was ever taken, as when the model's name was wrong, so the corrected job may start over.
            self._folder.discard("states")
            self._load()

    def _queue(self, table: str, row: Row, first_step: int, turns: Sequence[Turn]) -> None:
        rows, steps = self._pending[table]
        rows.extend([row])
        steps.extend(tables.step_row(row["rollout_id"], step, turn) for step, turn in enumerate(turns, first_step))
        self._pending_chars += sum(map(_size, turns))
        self._pending_chars += len(row.get("verifier_output") or "")

    def _derive(self) -> None:
        self._can_derive = False
        for table, rows in self.studies.tables().items():
            if table not in self._derived or not rows.equals(self._derived[table]):
                self._folder.write(table, f"{table}.parquet", rows)
            self._derived[table] = rows

    def _count_rollout(self, row: Row) -> None:
        self.n_rollouts += 1
        if row["error"] and (row["state_id"] or not self._job.source):
            self.errors[row["error"]] += 1
        self.studies.add_rollout(row)


def _empty_batches() -> dict[str, tuple[Gathered, Gathered]]:
    """A table's rows, and the steps that they commit."""
    return {table: (Gathered(table), Gathered("steps")) for table in ("states", "rollouts")}


def _is_retried(job: Job, causes: Collection[str], row: Row) -> bool:
    """The trajectories that `branch.from` brought in are not this job's to play."""
    return (
        bool(row["error"]) and (not causes or row["error"] in causes) and not (job.source and row["kind"] == "collect")
    )


def _size(turn: Turn) -> int:
    ids = sum(len(call.prompt_token_ids or ()) + 2 * len(call.completion_token_ids or ()) for call in turn.calls)
    return len(turn.action) + len(turn.observation) + len(turn.reply or "") + len(turn.memory or "") + 8 * ids


@contextmanager
def open_dataset(job: Job, catalog: Catalog, retry: Collection[str] | None = None) -> Iterator[Dataset]:
    """Create or resume the job's dataset. However the block ends, what was added is stored."""
    folder = Folder(job.output)
    # The folder stands by itself, so a job can be resumed after its source is gone.
    needs_source = job.source and (job.source.exists() or not folder.has_manifest)
    source = Source(job, catalog, job.source) if job.source and needs_source else None
    with folder.locked():
        dataset = Dataset(job, catalog, folder, source, retry)
        try:
            yield dataset
        finally:
            dataset.flush()
