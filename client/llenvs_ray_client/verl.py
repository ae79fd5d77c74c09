"""For verl: the agent loop `LlenvsAgentLoop`, and the advantage estimator `masked_grpo`."""

import time
import uuid
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, register_adv_est

from llenvs_ray_client.async_client import AsyncClient
from llenvs_ray_client.token_play import AbortedError, Completion, TokenPlayer, start_of


class LlenvsAgentLoop(AgentLoopBase):  # type: ignore[misc]
    def __init__(self, *arguments: Any, output: str, save_states: bool = True, **options: Any) -> None:
        """`output` is the service's folder."""
        super().__init__(*arguments, **options)
        self._output, self._save_states, limits = output, save_states, self.rollout_config
        self._player = TokenPlayer(
            self.tokenizer, self.apply_chat_template_kwargs, limits.prompt_length, limits.response_length
        )

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        session, metrics, weights = uuid.uuid4().hex, AgentLoopMetrics(), list[dict[str, Any]]()
        needs_logprobs = bool(sampling_params.get("logprobs"))

        async def generate(prompt: list[int], room: float) -> Completion:
            began, limit = time.monotonic(), int(min(room, sampling_params.get("max_tokens") or room))
            params = sampling_params | {"max_tokens": limit}
            reply = await self.server_manager.generate(request_id=session, prompt_ids=prompt, sampling_params=params)
            if reply.stop_reason in ("aborted", "abort"):
                raise AbortedError
            metrics.generate_sequences += time.monotonic() - began
            weights.append(reply.extra_fields)
            is_cut_off = len(reply.token_ids) >= limit and reply.token_ids[-1] != self.tokenizer.eos_token_id
            step = reply.extra_fields.get("global_steps")
            revision = None if step is None else f"{self.config.trainer.experiment_name}/step-{step}"
            return Completion(reply.token_ids, reply.log_probs, is_cut_off, revision)

        async with AsyncClient.from_folder(self._output) as client:
            start = start_of(row["raw_prompt"]) | {"save_states": self._save_states}
            sample = await replace(self._player, needs_logprobs=needs_logprobs).play(client, start, generate)
        steps = {
            name: pick((each[name] for each in weights if each.get(name) is not None), default=None)
            for name, pick in (("min_global_steps", min), ("max_global_steps", max))
        }
        return AgentLoopOutput(
            prompt_ids=sample.prompt_ids,
            response_ids=sample.response_ids,
            response_mask=sample.response_mask,
            response_logprobs=sample.logprobs if needs_logprobs else None,
            reward_score=sample.reward or 0.0,  # verl needs a number. `masked_grpo` ignores that of a masked rollout.
            num_turns=len(sample.rollout.messages),
            metrics=metrics,
            extra_fields={"rollout_id": sample.rollout.rollout_id, "error": sample.rollout.error, **steps},
        )


@register_adv_est("masked_grpo")  # type: ignore[untyped-decorator]
def masked_grpo(token_level_rewards: Any, response_mask: Any, index: Any, config: Any = None, **_: Any) -> Any:
    """GRPO in which a rollout that is wholly masked counts in no group's mean or deviation."""
    is_trained = response_mask.any(dim=-1).tolist()
    groups = numpy.array([str(uid) if is_trained[row] else f"masked {row}" for row, uid in enumerate(index)])
    normalises = config.get("norm_adv_by_std_in_grpo", True) if config else True
    sizes = Counter(groups)  # verl would take the reward of a rollout without siblings for its advantage.
    rewards = token_level_rewards * token_level_rewards.new_tensor([[sizes[each] > 1] for each in groups])
    return compute_grpo_outcome_advantage(rewards, response_mask, groups, norm_adv_by_std_in_grpo=normalises)
