"""Writes a SmolLM2 model as a GGUF file with 8-bit weights: write_gguf.py MODEL PATH."""

import json
import sys

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def write_gguf(model_name, path):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, AutoTokenizer.from_pretrained(model_name))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE rotates adjacent pairs
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        dtype = QUANTIZATION if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weights, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, tokenizer):
    tokens = range(len(tokenizer))
    added_tokens = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(tokens)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in added_tokens else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
