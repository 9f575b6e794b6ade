// Starting points for the commonest conversions.

export const PRESETS = {
  zero: {
    title: "Consolidate ZeRO",
    summary: "DeepSpeed shards into one model",
    steps: [],
    output: { dtype: "bfloat16" },
  },
  lora: {
    title: "Merge a LoRA",
    summary: "An adapter into its base model",
    steps: [{ op: "merge_lora" }],
  },
  qlora: {
    title: "Merge a QLoRA",
    summary: "An adapter into its quantized base",
    steps: [{ op: "dequantize" }, { op: "merge_lora" }],
  },
  fp8: {
    title: "Quantize to FP8",
    summary: "Half the size, for vLLM",
    steps: [{ op: "quantize", scheme: "fp8_dynamic" }],
  },
  gguf: {
    title: "Write GGUF",
    summary: "One file for llama.cpp",
    steps: [],
    output: { format: "gguf", quantization: "q8_0" },
  },
  positions: {
    title: "Extend positions",
    summary: "A longer context or larger images",
    steps: [{ op: "interpolate_positions", length: 2048 }],
  },
  dense: {
    title: "Densify blocks",
    summary: "Block-diagonal weights into dense",
    steps: [{ op: "densify_blockdiag" }],
  },
};

/** The locations and the other settings that the user has entered stay. */
export function withPreset(recipe, name) {
  const { steps, output } = structuredClone(PRESETS[name]);
  const format = recipe.output?.format === "gguf" ? undefined : recipe.output?.format;
  const kept = { ...recipe.output, format, dtype: undefined, quantization: undefined };
  return { ...recipe, steps, output: { ...kept, ...output } };
}
