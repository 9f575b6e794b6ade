// Starting points for the commonest conversions.

import { isSame } from "../lib/json.js";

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

const TURNS = { dequantize: -1, quantize: 1 }; // any other step needs plain weights

/**
 * Gives the new recipe, and what the preset has added to it. All that the user has entered stays.
 * Only what an `earlier` preset added goes, unless it was changed since.
 */
export function withPreset(recipe, name, earlier = { steps: [], output: {} }) {
  const preset = PRESETS[name];
  const steps = (recipe.steps ?? []).filter((step) => !earlier.steps.some((other) => isSame(step, other)));
  const output = filtered(recipe.output, (key, value) => value !== earlier.output[key]);
  const added = {
    steps: preset.steps.filter(({ op }) => !steps.some((own) => own.op === op)),
    output: filtered(preset.output, (key) => !(key in output)),
  };
  for (const step of added.steps) {
    const later = steps.findIndex(({ op }) => (TURNS[op] ?? 0) > (TURNS[step.op] ?? 0));
    steps.splice(later < 0 ? steps.length : later, 0, { ...step });
  }
  return [{ ...recipe, steps, output: { ...added.output, ...output } }, added];
}

const filtered = (mapping = {}, keeps) => Object.fromEntries(Object.entries(mapping).filter((pair) => keeps(...pair)));
