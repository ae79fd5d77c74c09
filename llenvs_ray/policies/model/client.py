"""Gets one reply from a model, and decides whose fault it is when there is none.

Only the try that gives the reply counts against the policy's time. Queues, pauses and failed tries do not.
"""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

import anyio

from llenvs_ray.core.errors import (
    ContextOverflowError,
    ConversationRefusedError,
    JobError,
    ModelError,
    ModelUnreachableError,
)
from llenvs_ray.core.ids import derive_seed, digest
from llenvs_ray.core.policy_config import ModelConfig
from llenvs_ray.core.records import ModelCall
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.model.endpoint import Endpoint
from llenvs_ray.policies.model.failures import TIMED_OUT, Diagnosis, Failure
from llenvs_ray.policies.model.keys import Keys
from llenvs_ray.policies.model.replies import UNPARSABLE, Reply
from llenvs_ray.policies.model.transport import Json, open_transport

_FIRST_PAUSE, _LONGEST_PAUSE, _POLL_SECONDS = 0.5, 30.0, 1.0
_SHUNNED_SECONDS = 30
"""How long an endpoint that was absent is only tried after the others."""
_LASTING_RETRIES = 2
"""After so many, a fault may be one that the conversation causes. Fewer say too little."""
_OVERLOADED = 529


@dataclass
class _Tries:
    """Of one request."""

    failures: list[str] = field(default_factory=list)
    retries: int = 0
    first_absence: float = math.inf
    goes_alone: bool = False
    server_works: bool = False
    """It answered a greeting between two tries."""


class ModelClient:
    def __init__(self, config: ModelConfig, concurrency: int | None = None) -> None:
        self._config, keys = config, Keys(config)
        self._transport = open_transport(config, keys.sent)
        self.endpoints = [Endpoint(url, config, self._transport, keys) for url in config.base_url or [""]]
        self._slots = anyio.CapacityLimiter(concurrency or math.inf)
        self._alone = asyncio.Lock()
        """Requests that keep getting a 500 take turns. A server with one cache for all fails those that collide."""
        self._outage_began = math.inf

    async def complete(
        self, policy_input: PolicyInput, messages: list[Json], *, tools: Sequence[Json] = (), purpose: str = "action"
    ) -> Reply:
        seed = policy_input.seed if purpose == "action" else derive_seed(policy_input.seed, purpose)
        request = {"messages": messages, "seed": seed} | ({"tools": list(tools)} if tools else {})
        tries = _Tries()
        while True:
            endpoint = self._endpoint(policy_input.family)
            async with AsyncExitStack() as held:
                with policy_input.clock.paused():
                    for queue in (self._alone, self._slots) if tries.goes_alone else (self._slots,):
                        await held.enter_async_context(queue)
                began = time.monotonic()
                try:
                    reply = await endpoint.ask(request, policy_input.turns)
                    policy_input.spend(reply.tokens)
                    endpoint.check_token_ids(reply)
                    break
                except Failure as failure:
                    diagnosis = endpoint.diagnose(failure, request)
                    if diagnosis.cause == "unparsable":  # The model sampled it, so a new try would be a second chance.
                        tries.failures.append(endpoint.describe(failure))
                        reply = Reply("", (), ModelCall(finish_reason=UNPARSABLE))
                        break
                    policy_input.clock.refund(time.monotonic() - began)
                    with policy_input.clock.paused():
                        pause = await self._pause_after(policy_input, endpoint, request, failure, diagnosis, tries)
                    tries.goes_alone = failure.status == 500 and tries.retries >= _LASTING_RETRIES
            with policy_input.clock.paused():
                await asyncio.sleep(pause)
        endpoint.absent_at, self._outage_began = -math.inf, math.inf
        text = None if purpose == "action" else reply.text
        return replace(reply, call=replace(reply.call, purpose=purpose, text=text, failures=tuple(tries.failures)))

    def limit_to(self, concurrency: int | None) -> None:
        self._slots.total_tokens = concurrency or math.inf

    async def aclose(self) -> None:
        await self._transport.close()

    def _endpoint(self, family: str) -> Endpoint:
        """Every actor ranks the endpoints alike for a family, so its rollouts share one prefix cache."""
        recent = time.monotonic() - _SHUNNED_SECONDS
        return min(self.endpoints, key=lambda each: (max(each.absent_at, recent), digest(family, each.url)))

    async def _pause_after(
        self,
        policy_input: PolicyInput,
        endpoint: Endpoint,
        request: Json,
        failure: Failure,
        diagnosis: Diagnosis,
        tries: _Tries,
    ) -> float:
        """Raises where no further try is due."""
        config, said, cause = self._config, endpoint.describe(failure), diagnosis.cause
        if not (cause == "absent" and said in tries.failures[-len(self.endpoints) :]):
            tries.failures.append(said)
        if cause == "absent":
            tries.retries, tries.first_absence = 0, min(tries.first_absence, time.monotonic())
            if not (pause := self._note_absence(policy_input, endpoint, said, tries.first_absence)):
                return 0
        elif cause == "overflow":
            raise ContextOverflowError(said) from None
        elif cause == "wrong_job" or (cause == "maybe_wrong_job" and await endpoint.refuses_greeting(request)):
            raise JobError(f"{said} {endpoint.advice(diagnosis)}") from None
        elif cause != "transient":
            raise (ConversationRefusedError if policy_input.turns else ModelError)(said) from None
        elif tries.retries >= config.max_retries:
            await self._check_lasting(policy_input, endpoint, request, failure, tries)
            return 0
        else:
            pause = min(_FIRST_PAUSE * 2 ** min(tries.retries, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
            tries.retries += 1
        if (wanted := failure.retry_after) is None:
            return pause
        if wanted > max(config.max_outage_sec, _LONGEST_PAUSE):
            raise ModelUnreachableError(f"{said} It asks for {wanted:.0f} s, over `max_outage_sec`.") from None
        return max(pause if cause == "absent" else 0, wanted)

    async def _check_lasting(
        self, policy_input: PolicyInput, endpoint: Endpoint, request: Json, failure: Failure, tries: _Tries
    ) -> None:
        """Raises, unless the server answers a greeting. The request then gets one more try.

        If that fails too, the fault follows the conversation, as with an endless reply or a template's exception.
        Playing such a rollout again, or leaving it out, would favour the policy.
        """
        said = tries.failures[-1]
        is_suspect = failure.status == TIMED_OUT or (failure.status >= 500 and failure.status != _OVERLOADED)
        if is_suspect and tries.server_works:
            raise ConversationRefusedError(f"{said} It does so for this conversation, and answers others.") from None
        if is_suspect and policy_input.turns and tries.retries >= _LASTING_RETRIES:
            with suppress(Failure):
                await endpoint.greet(request)
                tries.server_works = True
                return
        raise ModelError(f"{said} That was try {tries.retries + 1 + tries.server_works}, the last.") from None

    def _note_absence(self, policy_input: PolicyInput, endpoint: Endpoint, said: str, first_absence: float) -> float:
        """The pause before the next try: none while another endpoint may be there."""
        now, limit = time.monotonic(), self._config.max_outage_sec
        endpoint.absent_at = now
        if min(each.absent_at for each in self.endpoints) < first_absence:
            return 0
        if now - min(self._outage_began, first_absence) >= limit:
            raise ModelUnreachableError(f"{said} No server answered within `max_outage_sec`, {limit:g} s.") from None
        if self._outage_began == math.inf:
            self._outage_began = now
            policy_input.tell(f"{said} Waiting for it for up to {limit:g} s.")
        return _POLL_SECONDS
