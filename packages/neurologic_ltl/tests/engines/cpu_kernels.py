"""Lets vLLM's CUDA wheel run on a CPU. Import it before vLLM and Triton, in a separate process.

The frontend, the scheduler, the model runner and the samplers are vLLM's own. Triton interprets
their kernels, and torch replaces the CPU kernels for attention and top-p, which that wheel omits.
"""

import importlib
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM disables Triton, since it has no driver
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import torch

ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 28,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Each cache is [blocks, heads, block size, head size]."""
    block_size = key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key
    value_cache[slots // block_size, :, slots % block_size] = value


def compute_attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    block_size = key_cache.shape[2]
    starts = query_start_loc.tolist()
    for blocks, length, start, end in zip(
        block_table, seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        positions = torch.arange(length)
        keys, values = (
            cache[blocks[positions // block_size], :, positions % block_size].transpose(0, 1)
            for cache in (key_cache, value_cache)
        )
        mask = positions <= positions[length - (end - start) :, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


importlib.import_module("vllm.v1.worker.cpu.shm")  # vLLM's replacements for CUDA streams
operators = importlib.import_module("vllm._cpu_ops")
operators.cpu_attn_reshape_and_cache = write_cache
operators.cpu_attention_with_kv_cache = compute_attention
operators.cpu_attn_get_scheduler_metadata = lambda **_: None
filters = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
filters.apply_top_k_top_p_cpu = filters.apply_top_k_top_p_pytorch
torch.ops._C.init_cpu_memory_env = lambda nodes: None
