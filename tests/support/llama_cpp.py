"""Real llama.cpp, through its own programs."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support.servers import find_program


def run(program, *arguments, text=None):
    command = [find_program(program, "llama.cpp"), *map(str, arguments)]
    done = subprocess.run(command, input=(text or "").encode(), capture_output=True, timeout=600)
    output, log = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    assert done.returncode == 0, log[-3000:]
    return output, log


def tokens(model, text):
    return json.loads(run("llama-tokenize", "--model", model, "--stdin", "--ids", "--no-escape", text=text)[0])


def next_logits(model, prompt):
    """The prompt's tokens, and the logits that follow them. The cache is float32, so that only the weights differ."""
    with tempfile.TemporaryDirectory() as folder:
        exact = "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup"
        options = "--ctx-size", 512, "--threads", 1, "--save-logits", "--logits-output-dir", folder
        run("llama-debug", "--model", model, "--prompt", prompt, "--no-escape", *exact, *options)
        stem = Path(folder, f"llamacpp-{Path(model).stem}")
        ids, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return torch.from_numpy(ids).long(), torch.from_numpy(logits)


def quantize(source, output, name):
    run("llama-quantize", source, output, name, 1)
    return output


def perplexity(model, text_file, chunks):
    _, log = run("llama-perplexity", "--model", model, "--file", text_file, "--ctx-size", 512, "--chunks", chunks)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
