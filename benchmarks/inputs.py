"""The inputs, made once and kept in the benchmark's folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

QUIET = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
QUIET["TORCHDYNAMO_DISABLE"] = "1"  # or importing bitsandbytes, as PEFT does, would cost a peer seconds
LINEAR_VALUES = 22 * 2048 * (2 * 2048 + 2 * 256 + 3 * 5632)  # of the 1.1B model


class Inputs:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)

    def zero3(self):
        return self._made("zero3-500m", lambda draft: self._train(draft, stage=3, ranks=4, width=1376, layers=19))

    def zero2(self):
        return self._made("zero2-400m", lambda draft: self._train(draft, stage=2, ranks=2, width=1280, layers=18))

    def lora(self):
        return self._made("lora-1.1b", lambda draft: self._run([({}, ["benchmarks.with_peft", "make", draft])]))

    def llama_cpp_source(self):
        return self._for_gguf("llama-cpp-source", "fetch") / "llama.cpp"

    def lora_with_tokenizer(self):
        return self._for_gguf("lora-1.1b-tokenizer", "tokenizer", self.lora(), self.llama_cpp_source())

    def widened(self, model):
        return self._for_gguf("smollm2-wide", "widen", model)

    def _for_gguf(self, name, *arguments):
        return self._made(name, lambda draft: self._run([({}, ["benchmarks.make_gguf_inputs", *arguments, draft])]))

    def generated_zero3(self, ranks, tensors, parameters):
        options = ["--ranks", ranks, "--tensors", tensors, "--params", parameters]
        return self._made(
            f"generated-{ranks}-{tensors}-{parameters}",
            lambda draft: self._run([({}, ["tests.support.synthetic_zero", draft, *options])]),
        )

    def generated_lora(self, modules, patterns):
        return self._made(
            f"generated-lora-{modules}-{patterns}",
            lambda draft: self._run([({}, ["benchmarks.many_modules", draft, modules, patterns])]),
        )

    def generated_megatron(self, format):
        return self._made(f"megatron-{format}", lambda draft: self._run([({}, ["benchmarks.megatron", draft, format])]))

    def generated_fsdp(self, kind):
        return self._made(f"fsdp-{kind}", lambda draft: self._run([({}, ["benchmarks.make_fsdp", draft, kind])]))

    def nf4(self):
        arguments = ["benchmarks.with_quantizers", "to_nf4", self.lora() / "base"]
        return self._made("nf4-1.1b", lambda draft: self._run([({}, [*arguments, draft, "cpu"])]))

    def own_nf4(self):
        arguments = ["ckptforge_workers", "convert", "--quantize", "nf4", self.lora() / "base"]
        return self._made("own-nf4-1.1b", lambda draft: self._run([({}, [*arguments, draft])]))

    def llm_compressor(self):
        arguments = ["benchmarks.with_quantizers", "install"]
        return self._made("llm-compressor", lambda draft: self._run([({}, [*arguments, draft])]))

    def _made(self, name, make):
        path, draft = self.folder / name, self.folder / f"{name}.draft"
        if not path.exists():
            print(f"Making {name}...", file=sys.stderr)
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            draft.rename(path)
            os.sync()
        return path

    def _train(self, folder, stage, ranks, width, layers):
        folder.mkdir()
        world = {"WORLD_SIZE": ranks, "LOCAL_SIZE": ranks, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        arguments = ["benchmarks.make_zero", folder, stage, width, layers]
        self._run([(world | {"RANK": rank, "LOCAL_RANK": rank}, arguments) for rank in range(ranks)])

    def _run(self, modules):
        log = self.folder / "inputs.log"
        with log.open("w") as output:
            started = [
                subprocess.Popen(
                    [sys.executable, "-m", *map(str, arguments)],
                    env=os.environ | QUIET | {name: str(value) for name, value in variables.items()},
                    cwd=ROOT,
                    stdout=output,
                    stderr=output,
                )
                for variables, arguments in modules
            ]
            if any([process.wait() for process in started]):  # noqa: C419 - every one must be waited for
                sys.exit(f"An input could not be made. See {log}.")
