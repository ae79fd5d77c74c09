"""One of Harbor's agents. It acts in the container by itself, so a whole run of it is one step that no replay has."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from harbor.models.agent.context import AgentContext
from harbor.models.trial.config import AgentConfig
from harbor.models.trial.error_policy import ERROR_POLICIES
from harbor.models.trial.paths import TrialPaths

from llenvs_ray.core.errors import JobError, LlenvsError, ModelError, PolicyError, RolloutError, StartError
from llenvs_ray.core.policy_config import HarborAgentConfig
from llenvs_ray.core.records import ModelCall, StopReason, Turn
from llenvs_ray.env import artifacts
from llenvs_ray.env.harbor.channel_access import ChannelAccess
from llenvs_ray.env.harbor.environment import SandboxEnvironment
from llenvs_ray.env.history import conversation_at, task_step_at
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.policies.model.replies import MAX_NUMBER
from llenvs_ray.sandbox.actions.extraction import storable
from llenvs_ray.tasks.harbor_internals import set_oracle_step
from llenvs_ray.tasks.variables import redacted

_SETUP_SECONDS = 360
"""As in Harbor."""
_LOGS = "/logs/agent"


def check_agent(config: HarborAgentConfig) -> None:
    try:
        _factory().run_preflight(_as_harbors(config))
    except (Exception, SystemExit) as error:  # An agent can be anybody's code.
        raise JobError(f"Harbor cannot run the agent {config.agent}: {redacted(str(error))[:1000]}") from None


class HarborAgentPolicy:
    """Plays one rollout."""

    def __init__(self, config: HarborAgentConfig) -> None:
        self._config = config
        self._agent: Any = None
        self._has_run = False

    async def act(self, policy_input: PolicyInput) -> Decision:
        if self._agent is None:
            with policy_input.clock.paused():
                await self._set_up(policy_input)
        return Decision(json.dumps({"agent": self._config.agent}), literal=True, agent=partial(self._run, policy_input))

    async def _set_up(self, policy_input: PolicyInput) -> None:
        assert policy_input.sandbox is not None
        harbor, paths = policy_input.task.harbor, TrialPaths(policy_input.sandbox.scratch / "trial")
        paths.mkdir()
        stated = harbor.config.environment
        given = {key: value for key in ("mcp_servers", "skills_dir") if (value := getattr(stated, key))}
        given |= {"task_dir": harbor.task_dir, "trial_paths": paths} if self._config.agent == "oracle" else {}
        self._access = ChannelAccess(policy_input.sandbox)
        self._environment = SandboxEnvironment.for_sandbox(policy_input.sandbox, self._access, lambda: paths)
        self._environment.default_user = policy_input.task.agent_user
        try:
            create = partial(_factory().create_agent_from_config, _as_harbors(self._config), paths.agent_dir, **given)
            self._agent = await asyncio.to_thread(create, logger=logging.getLogger(__name__))
            self._agent.session_id = policy_input.sandbox.scratch.name
            async with self._in_container(), asyncio.timeout(_SETUP_SECONDS):
                await self._agent.setup(environment=self._environment)
        except LlenvsError:
            raise
        except Exception as error:
            raise StartError(f"The agent cannot be set up. {self._describe(error)}") from error

    async def _run(self, policy_input: PolicyInput, turn: Turn, seconds: float) -> tuple[Turn, StopReason]:
        agent, context, said = self._agent, AgentContext(), ""
        instruction, run = conversation_at(policy_input.task, policy_input.turns)[0], agent.run
        if policy_input.turns and (last := policy_input.turns[-1]).sequel == "same_conversation":
            resumes = self._has_run and agent.capabilities.resume
            instruction, run = (
                (last.notice or "", agent.resume) if resumes else (f"{instruction}\n\n{last.notice}", run)
            )
        task_step, self._has_run = task_step_at(policy_input.turns)[0], True
        ending: StopReason = "submitted"
        if self._config.agent == "oracle":
            set_oracle_step(agent, task_step)
        try:
            async with self._in_container(), asyncio.timeout(seconds) as limit:
                await run(instruction=instruction, environment=self._environment, context=context)
        except LlenvsError:
            raise
        except Exception as error:
            said = "" if limit.expired() else self._describe(error)
            ending = "trajectory_timeout" if limit.expired() else self._ending(error, said)
        finally:
            await self._gather(policy_input, task_step, context)
        call = _counted(context)
        return replace(turn, observation=said, calls=(call,) if call != ModelCall() else ()), ending

    async def _gather(self, policy_input: PolicyInput, task_step: int, context: AgentContext) -> None:
        """The agent's logs, and from them its tokens."""
        logs = self._environment.trial_paths.agent_dir
        with suppress(OSError, RolloutError):  # The grading finds out what became of the container.
            async with self._in_container():
                await self._environment.download_dir(_LOGS, logs)
                if self._config.agent == "oracle":  # The episode may go on, and be copied.
                    await self._environment.exec("rm -rf /solution", user="root")
        if context.is_empty():
            with suppress(Exception):  # Its logs can be cut short, or be anything that the model wrote.
                await asyncio.to_thread(self._agent.populate_context_post_run, context)
        call = _counted(context)
        policy_input.spend((call.prompt_tokens or 0) + (call.completion_tokens or 0))
        if policy_input.artifacts:
            target = policy_input.artifacts / (policy_input.task.steps[task_step].name or "")
            await asyncio.to_thread(artifacts.keep, [artifacts.Artifact(_LOGS, _LOGS[1:], logs)], target)

    @asynccontextmanager
    async def _in_container(self) -> AsyncIterator[None]:
        try:
            with self._environment.scoped_exec_env(self._agent.extra_env):
                yield
        finally:
            self._access.close_extra_channels()

    def _ending(self, error: Exception, said: str) -> StopReason:
        """Harbor knows which of its errors leave a reward that is the agent's own. Any other is raised."""
        name = next((kind.__name__ for kind in type(error).__mro__ if kind.__name__ in ERROR_POLICIES), None)
        if not name:
            raise PolicyError(said) from error
        if (rule := ERROR_POLICIES[name]).has_valid_reward:
            return "context_overflow" if name.startswith("Context") else "agent_exited"
        raise (ModelError if rule.should_retry else PolicyError if rule.should_grade else JobError)(said) from error

    def _describe(self, error: Exception) -> str:
        said = redacted(f"{type(error).__name__}: {error}")
        return storable(f"The agent {self._config.agent} raised {said[:2000]}")


def _counted(context: AgentContext) -> ModelCall:
    """An agent passes on whatever its server or its logs say. A count that cannot be true is left out."""
    counts = context.n_input_tokens, context.n_output_tokens
    prompt, completion = (n if type(n) is int and 0 <= n < MAX_NUMBER else None for n in counts)
    return ModelCall(prompt_tokens=prompt, completion_tokens=completion)


def _as_harbors(config: HarborAgentConfig) -> AgentConfig:
    return AgentConfig(name=config.agent, model_name=config.model, kwargs=config.kwargs, env=config.env)


def _factory() -> Any:
    from harbor.agents.factory import AgentFactory

    return AgentFactory
