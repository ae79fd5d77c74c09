"""Converts stored rows to a different `reward_key`.

That is possible because each row keeps all of its verifier's rewards.
"""

import json

from llenvs_ray.core.errors import VerifierError, blame_for
from llenvs_ray.core.records import reward_under
from llenvs_ray.core.rows import Row


def rekeyed_rollout(row: Row, key: str | None) -> Row:
    """Return a row of `rollouts` with the reward that `key` selects.

    If the verifier gave no such reward, the row becomes an error, as it would have in a job with this key.
    """
    if row["error"] or row["rewards"] is None:
        return row
    if (reward := reward_under(key, rewards := json.loads(row["rewards"]))) is not None:
        return row | {"reward": reward}
    message = f"The verifier of {row['task_name']} gave the rewards {list(rewards)}, and none is `{key or 'reward'}`."
    error = {"error": VerifierError.code, "error_message": message, "blame": blame_for(VerifierError.code)}
    return row | error | {"status": "error", "stop_reason": "error", "reward": None}


def rekeyed_process_reward(row: Row, key: str | None) -> Row:
    """Return a row of `states` or `steps` with the process reward that `key` selects."""
    if row["process_rewards"] is None:
        return row
    return row | {"process_reward": reward_under(key, json.loads(row["process_rewards"]))}
