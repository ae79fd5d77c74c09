"""Runs under the trainers' Python. For each pair of arguments CHECK EXPORT, it writes what it saw to EXPORT.CHECK.json.

The model is tiny and random, and its tokenizer is learned from the export, so nothing is downloaded.
"""

import json
import sys
from pathlib import Path

import datasets
import jinja2
import tokenizers
import torch
import transformers
import trl
from trl.chat_template_utils import supports_tool_calling

TEMPLATES = Path(trl.__file__).with_name("chat_templates")


def tokenizer_for(data):
    learned = tokenizers.ByteLevelBPETokenizer()
    template = (TEMPLATES / "qwen3.jinja").read_text()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    texts = [template, *map(json.dumps, data), *(row.get("tools", "") for row in data)]
    learned.train_from_iterator(texts, vocab_size=2000, min_frequency=1, special_tokens=special, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(learned.to_str()),
        pad_token=special[0],
        eos_token=special[2],
        chat_template=template,
    )


def train(trainer_type, config_type, model_type, folder, carries_loss):
    """One epoch, with the trainer's defaults. `carries_loss` gives a batch's mask of the tokens that are trained."""
    data = datasets.load_dataset(str(folder), split="train")
    tokenizer, work = tokenizer_for(data), folder.with_name(f"{folder.name}-model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=1, **sizes)
    model_type(config).save_pretrained(work)
    model, trained = model_type.from_pretrained(work), []

    class Watched(trainer_type):
        def compute_loss(self, model, inputs, *arguments, **options):
            masked = zip(inputs["input_ids"], carries_loss(inputs), strict=True)
            trained.extend(tokenizer.decode(ids[mask]) for ids, mask in masked)
            return super().compute_loss(model, inputs, *arguments, **options)

    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    arguments = config_type(str(work), use_cpu=True, num_train_epochs=1)
    result = Watched(model=model, args=arguments, train_dataset=data, processing_class=tokenizer).train()
    has_moved = not torch.equal(before, torch.nn.utils.parameters_to_vector(model.parameters()))
    return {"trained": trained, "steps": result.global_step, "loss": result.training_loss, "has_moved": has_moved}


def sft(folder):
    return train(trl.SFTTrainer, trl.SFTConfig, transformers.Qwen3ForCausalLM, folder, lambda b: b["labels"] != -100)


def dpo(folder):
    model_type = transformers.Qwen3ForCausalLM
    return train(trl.DPOTrainer, trl.DPOConfig, model_type, folder, lambda batch: batch["completion_mask"].bool())


def prm(folder):
    from trl.experimental.prm import PRMConfig, PRMTrainer

    labels = []

    def carries_loss(batch):
        labels.extend(row[row != -100].tolist() for row in batch["labels"])
        return batch["labels"] != -100

    found = train(PRMTrainer, PRMConfig, transformers.Qwen3ForTokenClassification, folder, carries_loss)
    return found | {"labels": labels, "version": trl.__version__}


def templates(folder):
    """For each of TRL's templates that takes such a conversation, the completions as the trainers cut them."""
    data = datasets.load_dataset(str(folder), split="train")
    tokenizer, found = tokenizer_for(data), {}
    tokenizer.bos_token = tokenizer.pad_token
    names = sorted({"completion", "chosen", "rejected"} & set(data.column_names))
    samples = {json.dumps([row["prompt"], row[name]]): (row, name) for row in data for name in names}
    for file in TEMPLATES.glob("*.jinja"):
        tokenizer.chat_template = file.read_text()
        if takes_plain_chat(tokenizer) and ("tools" not in data.column_names or supports_tool_calling(tokenizer)):
            try:
                found[file.stem] = [completion_in(tokenizer, row, name) for row, name in samples.values()]
            except (TypeError, jinja2.TemplateError) as error:
                found[file.stem] = str(error)
    return found


def takes_plain_chat(tokenizer):
    """Some templates have no system role, and some read only lists of text and images."""
    messages = [{"role": role, "content": f"{role} speaks"} for role in ("system", "user", "assistant")]
    try:
        return "assistant speaks" in tokenizer.apply_chat_template(messages, tokenize=False)
    except jinja2.TemplateError:
        return False


def completion_in(tokenizer, row, name):
    from trl.data_utils import common_prefix_length  # The older TRL lacks it.

    options = {"tools": json.loads(row.get("tools", "null")), "tokenize": False, **row.get("chat_template_kwargs", {})}
    start = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template(row["prompt"] + row[name], **options)
    return whole[common_prefix_length(start, whole) :]


if __name__ == "__main__":
    for name, folder in zip(sys.argv[1::2], map(Path, sys.argv[2::2]), strict=True):
        folder.with_name(f"{folder.name}.{name}.json").write_text(json.dumps(globals()[name](folder)))
