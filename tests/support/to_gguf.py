"""Runs under the model server's Python. `to_gguf.py MODEL FILE` writes one of SmolLM2's models for llama.cpp."""

import json
import sys

import gguf
import transformers

name, file = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokenizer, config = transformers.AutoTokenizer.from_pretrained(name), model.config

writer = gguf.GGUFWriter(file, "llama")
writer.add_context_length(config.max_position_embeddings)
writer.add_block_count(config.num_hidden_layers)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

tokens, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(tokens))])
writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
writer.add_eos_token_id(tokenizer.eos_token_id)
writer.add_add_bos_token(False)
writer.add_chat_template(tokenizer.chat_template)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for key, weight in model.named_parameters():
    weight = weight.detach().float()
    if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring pairs, and not two halves.
        weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    writer.add_tensor(names.get_name(key, [".weight"]), (weight.half() if weight.dim() > 1 else weight).numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
