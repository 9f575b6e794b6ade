"""Real llama.cpp on our files of a real model, against the tokenizer, transformers and `llama-quantize`."""

from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from gguf import GGUFReader
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.measuring import against, cleared, print_table
from ckptforge_workers import convert
from tests.support import llama_cpp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "debugger"))  # of Python's own manual
ODD_TEXT = "<|im_start|>user\nIt's  1234567 café 日本語 🦙\t\r\n    don'T<|im_end|>\n"
CHUNKS, CHUNK = 4, 512


def perplexity_in_transformers(model, ids):
    """As llama-perplexity counts it: over the second half of each chunk."""
    chunks = torch.tensor(ids[: CHUNKS * CHUNK]).view(CHUNKS, CHUNK)
    losses = [
        torch.nn.functional.cross_entropy(model(chunk[None]).logits[0, CHUNK // 2 : -1], chunk[CHUNK // 2 + 1 :])
        for chunk in chunks
    ]
    return torch.stack(losses).mean().exp().item()


def types_in(path):
    counts = Counter(tensor.tensor_type.name for tensor in GGUFReader(path).tensors if len(tensor.shape) > 1)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def measure(inputs, runs, device, start_service):
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    wide = inputs.widened(source)
    folder = cleared(inputs.folder / "gguf-quality")
    folder.mkdir()
    (folder / "text").write_text(TEXT)

    def written(model, name, **output):
        path = folder / f"{name}.gguf"
        convert({"source": str(model), "output": {"uri": str(path), "if_exists": "replace", **output}}, device=device)
        return path

    def perplexity(path):
        return llama_cpp.perplexity(path, folder / "text", CHUNKS)

    def row(label, path, theirs, most):
        ours = perplexity(path)
        verdict = against(abs(ours / theirs - 1) <= most, f"{most:.1%}")
        return label, types_in(path), f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}", verdict

    def perplexities():
        yield row("f16, against transformers", f16, perplexity_in_transformers(model, tokenizer.encode(TEXT).ids), 1e-3)
        cases = [(source, "", name) for name in ("q8_0", "q4_0", "q4_k_m")]
        for origin, remark, name in [*cases, (wide, ", widened", "q4_0"), (wide, ", widened", "q4_k_m")]:
            theirs = llama_cpp.quantize(written(origin, "exact"), folder / "theirs.gguf", name)
            yield row(name + remark, written(origin, "ours", quantization=name), perplexity(theirs), 0.02)

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    f16 = written(source, "f16", dtype="f16")
    expected = tokenizer.encode(ODD_TEXT + TEXT).ids
    are_equal = llama_cpp.tokens(f16, ODD_TEXT + TEXT) == expected
    ids, logits = llama_cpp.next_logits(f16, TEXT[:1000])
    gap = (logits - model(ids[None]).logits[0, -1]).abs().max().item()
    checks = [
        ("Tokens, against tokenizer.json", f"{len(expected):,} tokens", against(are_equal, "equal")),
        (f"f16 logits after {len(ids)} tokens, against float32", f"{gap:.3f} apart at most", against(gap < 0.1, "0.1")),
    ]
    print_table(f"{MODEL} in llama.cpp", ("Measure", "Result", "Target"), checks)
    print_table("Perplexity", ("File", "Matrices", "Ours", "Reference", "Difference", "Target"), perplexities())
    cleared(folder)
