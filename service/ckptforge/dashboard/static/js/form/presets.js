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
  return { ...recipe, steps, output: { ...recipe.output, dtype: undefined, ...output } };
}
