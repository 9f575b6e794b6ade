"""Into and out of quantized weights, against the libraries that do that."""

import sys

from benchmarks import floors
from benchmarks.measuring import print_table
from benchmarks.peers import HEADER, Work, compare

MODULE = ("-m", "benchmarks.with_quantizers")


def works(inputs, device):
    plain, nf4, python = inputs.lora() / "base", inputs.nf4(), inputs.llm_compressor() / "bin/python"

    recipe = {"source": str(nf4), "steps": [{"op": "dequantize"}]}
    command = (sys.executable, *MODULE, "from_nf4", nf4, "OUTPUT", device)
    one_bf16_step = ("--rtol", 2**-7)
    peer = "transformers with bitsandbytes"
    yield Work("NF4 to bf16, 1.1B", nf4, recipe, peer, command, 3, one_bf16_step, arithmetic=floors.from_nf4)

    recipe = {"source": str(plain), "steps": [{"op": "quantize", "scheme": "fp8_dynamic"}]}
    command = (python, *MODULE, "to_fp8", plain, "OUTPUT", device)
    one_fp8_step = ("--rtol", 2**-3, "--atol", 2**-9)  # it divides in bf16, and so rounds twice
    yield Work(
        "bf16 to FP8, 1.1B",
        plain,
        recipe,
        "`model_free_ptq`",
        command,
        2,
        one_fp8_step,
        same_config=False,
        arithmetic=floors.to_fp8,
    )


def measure(inputs, runs, device, start_service):
    prepared = list(works(inputs, device))
    with start_service() as service:
        table = (row for work in prepared for row in compare(work, service, runs, device))
        print_table("Quantized weights", HEADER, table)
