"""Runs under a trainer's Python. `adapter_checks.py TRAINER OUTPUT` drives its adapter against a running service.

The service has the task `t`, which wants a file /good, and the task `unbuildable`. Only the model server is a stand-in.
"""

import asyncio
import importlib.util
import sys
from types import SimpleNamespace

import transformers

from llenvs_ray_client import Client

trainer, output = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
END = "<|im_end|>"


def spelled(text):
    """One token for each letter, which tokenising the text again would not give."""
    return [*(tokenizer.encode(letter)[0] for letter in text), tokenizer.eos_token_id]


def sample(prompt_ids, command):
    return spelled("SUBMIT" if tokenizer.decode(prompt_ids).count("assistant") > 1 else command)


def trained(ids, mask):
    return [id_ for id_, is_trained in zip(ids, mask, strict=True) if is_trained]


def prompts():
    """From the task's start twice, from a saved state, and from a task that gives no reward."""
    with Client.from_folder(output) as client:
        (parent,) = client.rollouts(task="t", policy={"type": "scripted", "commands": ["touch /good"]})
    return [[{"role": "user", "content": text}] for text in ("t", "t", parent.state_ids[1], "unbuildable", "t")]


def check_samples(ids, masks, command):
    assert [trained(*each) for each in zip(ids, masks, strict=True)] == [
        *[spelled(command) + spelled("SUBMIT")] * 2,
        spelled("SUBMIT"),
        [],
        [],
    ]
    assert tokenizer.decode(ids[0]).startswith(f"{command}{END}\n<|im_start|>user\n")


async def verl():
    import numpy
    import torch
    from omegaconf import OmegaConf
    from verl.experimental.agent_loop import agent_loop
    from verl.trainer.ppo.ray_trainer import compute_advantage
    from verl.workers.rollout.replica import TokenOutput

    class Server:
        stop_reason = "completed"

        async def generate(self, request_id, *, prompt_ids, sampling_params):
            ids = sample(prompt_ids, "touch /good")[: sampling_params["max_tokens"]]
            return TokenOutput(
                token_ids=ids,
                log_probs=[-1.0] * len(ids),
                stop_reason=self.stop_reason,
                extra_fields={"global_steps": 3},
            )

    # This is verl's own worker, without the set-up that needs its model and its GPUs.
    worker, rollout = object.__new__(agent_loop.AgentLoopWorker), {"prompt_length": 200, "response_length": 100}
    config = OmegaConf.create(
        {"actor_rollout_ref": {"rollout": rollout}, "data": {}, "trainer": {"experiment_name": "a"}}
    )
    vars(worker).update(config=config, rollout_config=config.actor_rollout_ref.rollout, tokenizer=tokenizer, tools=[])
    vars(worker).update(dict.fromkeys(["processor", "hf_model_type", "dataset_cls", "reward_loop_worker_handles"]))
    vars(worker).update(llm_client=Server(), distillation_enabled=False, mm_processor_kwargs={})
    agent_loop._agent_loop_registry["ours"] = {"_target_": "llenvs_ray_client.verl.LlenvsAgentLoop", "output": output}

    async def run(prompt):
        trajectory = {"step": 0, "sample_index": 0, "rollout_n": 0, "validate": False}
        return await worker._run_agent_loop({"logprobs": True}, trajectory, agent_name="ours", raw_prompt=prompt)

    *plain, last = prompts()
    outputs = await asyncio.gather(*map(run, plain))
    Server.stop_reason = "aborted"
    data = worker._postprocess([*outputs, await run(last)])
    batch = data.batch
    check_samples(batch["responses"].tolist(), batch["response_mask"].tolist(), "touch /good")
    assert batch["rm_scores"].sum(-1).tolist() == [1, 1, 1, 0, 0]
    assert torch.equal(-batch["rollout_log_probs"], batch["response_mask"].float())
    assert list(data.non_tensor_batch["error"]) == [None, None, None, "build_failed", "cancelled"]

    batch["token_level_rewards"], data.non_tensor_batch["uid"] = batch["rm_scores"], numpy.array(["same"] * 5)
    assert compute_advantage(data, "grpo").batch["advantages"].any()
    assert not compute_advantage(data, "masked_grpo", config={}).batch["advantages"].any()
    data.non_tensor_batch["uid"] = numpy.array([*"aabbb"])
    assert not compute_advantage(data, "masked_grpo", config={}).batch["advantages"].any()

    Server.stop_reason, config.actor_rollout_ref.rollout.response_length = "completed", 20
    short = await run(last)
    assert short.response_ids.shape == (1, 20) and short.reward_score == 1


async def skyrl():
    from skyrl.train.config import GeneratorConfig
    from skyrl.train.generators.base import GeneratorInterface
    from skyrl.train.generators.utils import concatenate_generator_outputs, prepare_generator_input
    from skyrl.train.utils.trainer_utils import validate_generator_output

    from llenvs_ray_client.skyrl import LlenvsGenerator

    async def generate(request, model):
        ids = sample(*request["prompt_token_ids"], "touch /good")
        return {
            "response_ids": [ids],
            "response_logprobs": [[-1.0] * len(ids)],
            "stop_reasons": [request["sampling_params"]["ends"]],
        }

    async def run(prompts, ends):
        rows = [{"prompt": each, "env_class": None, "env_extras": {}, "uid": "same"} for each in prompts]
        batch, _ = prepare_generator_input(rows, 1, {"logprobs": 1, "ends": ends}, "none", "train", 3)
        validate_generator_output(len(rows), result := await generator.generate(batch))
        return result

    generator = LlenvsGenerator(
        output, GeneratorConfig(max_input_length=512), tokenizer, SimpleNamespace(generate=generate)
    )
    assert isinstance(generator, GeneratorInterface)
    *plain, last = prompts()
    result = concatenate_generator_outputs([await run(plain, "stop"), await run([last], "abort")])
    check_samples(result["response_ids"], result["loss_masks"], "touch /good")
    assert result["rewards"] == [1, 1, 1, 1, 0]
    assert result["rollout_logprobs"] == [[-each for each in mask] for mask in result["loss_masks"]]


async def trl():
    """A random model with Qwen3's template, whose replies are replaced by tool calls. The service is in tool mode."""
    import datasets
    import trl
    from trl.chat_template_utils import add_response_schema, qwen3_chat_template

    from llenvs_ray_client.trl import RolloutFunc, task_reward

    tokenizer.chat_template, seen = qwen3_chat_template, []
    add_response_schema(tokenizer)
    calls = [
        '{"name": "execute_command", "arguments": {"command": "touch /good"}}',
        '{"name": "submit", "arguments": {}}',
    ]
    replies = [[*tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>"), tokenizer.eos_token_id] for call in calls]

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompts, *_):
            return [replies[tokenizer.decode(each).count("<tool_response>")] for each in prompts], None, None

        def compute_loss(self, model, inputs, *arguments, **options):
            masks = inputs["completion_mask"] * inputs["tool_mask"]
            seen.extend(
                zip(
                    map(trained, inputs["completion_ids"].tolist(), masks.tolist()),
                    inputs["advantages"].tolist(),
                    strict=True,
                )
            )
            return super().compute_loss(model, inputs, *arguments, **options)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = {
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
    }
    rollouts = RolloutFunc(output)
    Trainer(
        model=model,
        processing_class=tokenizer,
        args=trl.GRPOConfig(f"{output}.trl", max_steps=1, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["t", "t"]}),
        # The service has one container, for which the two processes have to take turns.
        rollout_func=lambda _, trainer: rollouts(["t", "unbuildable"], trainer),
        reward_funcs=task_reward,
    ).train()
    assert sorted(seen) == [([], 0), (replies[0] + replies[1], 0)], seen


assert not importlib.util.find_spec("llenvs_ray")
asyncio.run({"verl": verl, "skyrl": skyrl, "trl": trl}[trainer]())
