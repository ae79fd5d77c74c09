"""The job file's keys, declared once. The larger sections are in `params`, `policy_config` and `branching`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from llenvs_ray.core.branching import MAX_ROLLOUTS, BranchConfig
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.records import RestoreChoice
from llenvs_ray.core.sections import Amount, Anchored, Count, Section, Several, Whole


class CollectConfig(Section):
    trajectories_per_task: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 1
    """How often the job's policy plays each task from its start."""


class SnapshotsConfig(Section):
    quota_gb: Annotated[float, Field(strict=True, gt=0)] | None = None
    """The most that `snapshots/` may hold. A state that does not fit starts from an earlier snapshot, and replays the
    rest."""
    keep: Literal["all", "needed"] = "all"
    """`needed` removes a trajectory's snapshots once all its branches are stored. On a finished job, that is all of
    them."""
    cache_gb: Amount = 20
    """Past this, a node drops unpacked snapshots that no live container stands on. It also caps the snapshots that
    replays leave."""
    with_images: StrictBool = False
    """Also store the task images, outside the quota. Without them another machine may only be able to replay."""

    @property
    def quota_bytes(self) -> int | None:
        return None if self.quota_gb is None else round(self.quota_gb * 1e9)

    @property
    def cache_bytes(self) -> int:
        return round(self.cache_gb * 1e9)


class ClusterConfig(Section):
    max_containers: Count | None = None
    """Live containers at once, over all nodes. The default is 2 for each CPU, as memory and the tasks' own needs allow.
    Raise it when the model is slow."""
    address: str | None = None
    """The host:port of a running Ray cluster that has a node on this machine. The default is an embedded Ray."""
    folder: Anchored | None = None
    """In place of an address and a token: the folder that `llenvs-ray node` was given."""

    @property
    def is_external(self) -> bool:
        return bool(self.address or self.folder)

    @model_validator(mode="after")
    def _names_one_cluster(self) -> Self:
        if self.address and self.folder:
            raise ValueError("takes an `address` or a `folder`, not both")
        if self.address and "://" in self.address:
            raise ValueError("`address` should be the head's host:port. Ray's client mode cannot run a job")
        return self


def _sbatch_option(option: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=[^'\"\\\x00-\x1f\x7f]*)?", option):
        raise ValueError("should look like --account=NAME, on one line, without quotes or backslashes")
    return option


class SlurmConfig(Section):
    options: list[Annotated[str, AfterValidator(_sbatch_option)]] = []
    """For sbatch, such as `--account=NAME`."""
    setup: Several[str] = []
    """Shell commands that come first, such as `module load apptainer`."""
    model_server: str | None = None
    """A shell command that serves the policy's model, on the first node. With several nodes it must listen on all
    addresses: `localhost` in a `base_url` becomes that node's."""
    model_wait_sec: Count = 1800
    """How long the model server may take to give its first answer."""
    stop_sec: Annotated[Count, Field(le=65535)] = 120
    """How long before the time limit the job stores its work and requeues. Slurm may signal up to a minute earlier."""
    max_requeues: Whole = 20
    """How often the job may requeue itself."""


class Job(Section):
    output: Anchored
    """The dataset's folder: new, empty, or this job's own."""
    seed: StrictInt = 0
    """Every rollout's id and seeds derive from it."""
    environment: EnvironmentConfig
    """The tasks, and how they are played and graded."""
    policy: PolicyConfig
    """Plays the collected trajectories."""
    collect: CollectConfig = CollectConfig()
    """The trajectories that are played from the start of each task."""
    branch: BranchConfig | None = None
    """The rollouts that are played from those trajectories' states. Leave it out to only collect."""
    snapshots: SnapshotsConfig = SnapshotsConfig()
    """How much room saved states may take."""
    cluster: ClusterConfig = ClusterConfig()
    """Where the containers run, and how many."""
    slurm: SlurmConfig = SlurmConfig()
    """For the script that `llenvs-ray slurm` writes."""
    keep_artifacts: Literal["collect", "all", "none"] = "collect"
    """Which rollouts' artifacts are stored: those of collected trajectories, of branches too, or none."""
    max_total_tokens: Count | None = None
    """The job stops once its requests, over all its runs, have used so many. May be raised to go on."""

    @property
    def source(self) -> Path | None:
        return self.branch.source if self.branch else None

    @property
    def branch_policy(self) -> PolicyConfig:
        return self.branch.policy if self.branch and self.branch.policy else self.policy

    @property
    def restore(self) -> RestoreChoice:
        """How branched states are saved. `state_capture_mode` decides where `branch.restore` leaves it open."""
        mode = self.environment.params.state_capture_mode
        return self.branch.restore if self.branch and (self.branch.restore != "auto" or mode == "replay") else mode

    @model_validator(mode="before")
    @classmethod
    def _terminus_has_its_terminal(cls, data: object) -> object:
        match data:
            case {"policy": {"type": "terminus-2"}} | {"branch": {"policy": {"type": "terminus-2"}}}:
                return _with_default_param(data, "text_exec_mode", "tmux_session")
        return data

    @model_validator(mode="before")
    @classmethod
    def _takes_snapshots(cls, data: object) -> object:
        """Few real trajectories replay faithfully, so a later job or a resumed one needs their snapshots."""
        return _with_default_param(data, "state_capture_mode", "auto") if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        params = self.environment.params
        if why := self.policy.why_unfit(params) or self.branch_policy.why_unfit(params):
            raise ValueError(why)
        if params.snapshot_artifact_root:
            raise ValueError("a job keeps its snapshots under `output`; remove `snapshot_artifact_root`")
        if self.source == self.output:
            raise ValueError("`branch.from` is the job's own `output`; choose a new one")
        if self.source and self.collect != CollectConfig():
            raise ValueError("a job with `branch.from` collects nothing; remove `collect`")
        if branch := self.branch:
            if why := branch.why_unfit(params):
                raise ValueError(why)
            taken_whole = branch.repeats_actions and not self.source and self.policy.type == "harbor"
            if taken_whole or (branch.actions.sampled and self.branch_policy.type == "harbor"):
                raise ValueError("an agent of Harbor's runs whole, so it has no action for `branch` to force or find")
        return self


def _with_default_param(job: Any, key: str, value: object) -> object:
    environment = job.get("environment")
    if isinstance(environment, dict) and isinstance(params := environment.get("params") or {}, dict):
        return {**job, "environment": environment | {"params": {key: value} | params}}
    return job
