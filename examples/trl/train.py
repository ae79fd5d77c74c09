"""Trains a tiny model by GRPO on a CPU, through a running service. It needs `trl` and `llenvs-ray-client`.

    python train.py OUTPUT [STEPS [SHARE_OF_GROUPS_FROM_SAVED_STATES [SEED]]]

The model starts out random. Each of its tokens is a whole command, and it has to find the order that solves the task.
For a real model, pass its name as `model`, leave out `processing_class`, and allow longer completions.
"""

import sys
import tempfile

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from llenvs_ray_client import Client
from llenvs_ray_client.trl import RolloutFunc, task_reward

output, steps, from_states, seed = *sys.argv[1:], *["40", "0", "0"][len(sys.argv) - 2 :]
set_seed(int(seed))

words = ["[other]", "pkg fetch", "pkg build", "pkg check", "pkg install", "pkg clean"]
lines = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="[other]"))
lines.pre_tokenizer = pre_tokenizers.Split("\n", "removed")
template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
tokenizer = PreTrainedTokenizerFast(tokenizer_object=lines, eos_token="[other]", chat_template=template)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), **sizes))
model.generation_config.eos_token_id = list(range(len(words)))  # Any token is a whole reply.

with tempfile.TemporaryDirectory() as folder, Client.from_folder(output) as client:
    settings = GRPOConfig(
        folder,
        max_steps=int(steps),
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=1,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        seed=int(seed),
        use_cpu=True,
        bf16=False,
    )
    GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": client.tasks() * 100}),  # A prompt is a task's name or a state's id.
        rollout_func=RolloutFunc(output, from_states=float(from_states), save_states=float(from_states) > 0),
        reward_funcs=task_reward,
    ).train()
