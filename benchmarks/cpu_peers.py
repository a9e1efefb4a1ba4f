"""The peers of benchmarks/cpu.py. Each runs in a process of its own, which never imports `pipeline`.

    python -m benchmarks.cpu_peers FUNCTION

reads the function's arguments as a JSON object, and prints its result as JSON on the last line.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def mlx_lm(folder: str, prompts: list[list[int]], tokens: int) -> dict[str, float]:
    from mlx_lm import load
    from mlx_lm.generate import BatchGenerator

    generator = BatchGenerator(load(folder)[0], completion_batch_size=len(prompts))
    generator.insert(prompts, [tokens] * len(prompts))
    with generator.stats() as stats:
        while generator.next_generated():
            pass
    return {"prefill_rate": stats.prompt_tps, "decode_rate": stats.generation_tps}


def make_gguf(folder: str, weights: str, kind: str, path: str) -> None:
    """Convert a Llama, whose float32 weights are in an .npz file. Prompts arrive as tokens, so it needs no words."""
    import gguf

    config = json.loads(Path(folder, "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in np.load(weights).items():
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        if "attn_q" in name or "attn_k" in name:
            # llama.cpp rotates neighbouring coordinates, where the checkpoint pairs the halves of a head.
            weight = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        form = gguf.GGMLQuantizationType[kind.upper() if weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, form), raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path: str, prompts: list[list[int]], tokens: int, cache: str, flash: bool) -> dict[str, object]:
    """Greedy answers for all rows at once, in seconds of prefill and of decode."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows, length = len(prompts), len(prompts[0])
    options = llama.llama_context_default_params()
    options.n_seq_max, options.n_ctx = rows, rows * 256 * -(-(length + tokens) // 256)
    options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
    options.type_k = options.type_v = getattr(llama, f"GGML_TYPE_{cache.upper()}")
    options.flash_attn_type = int(flash)
    context = llama.llama_init_from_model(model, options)
    batch = llama.llama_batch_init(options.n_batch, 0, 1)

    def forward(entries: list[tuple[int, int, int]]) -> list[int]:
        """(row, position, token) entries -> the next token after each that ends a prompt or is past it."""
        for index, (row, position, token) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = (
                token,
                position,
                position >= length - 1,
            )
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        batch.n_tokens = len(entries)
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        wanted = (llama.llama_get_logits_ith(context, i) for i in range(len(entries)) if batch.logits[i])
        return [int(np.ctypeslib.as_array(logits, (words,)).argmax()) for logits in wanted]

    forward([(0, length, 0)])
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    started = time.perf_counter()
    steps = [[forward([(row, *entry) for entry in enumerate(prompt)])[0] for row, prompt in enumerate(prompts)]]
    prefilled = time.perf_counter()
    for position in range(length, length + tokens - 1):
        steps.append(forward([(row, position, token) for row, token in enumerate(steps[-1])]))
    return {
        "prefill": prefilled - started,
        "decode": time.perf_counter() - prefilled,
        "first_tokens": steps[0],
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
