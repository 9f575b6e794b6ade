// JSON whose numbers keep their spelling: in a model's config, 4.0 must not turn into the integer 4.

export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value,
  );
}

export const exactCopy = (value) => parseExactly(JSON.stringify(value));

export const isMapping = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export function isSame(one, other) {
  const plain = (value) => JSON.stringify(JSON.parse(JSON.stringify(value ?? null)));
  return plain(one) === plain(other);
}

/** The value that the text spells as JSON; otherwise the text. */
export function parseOrText(text) {
  try {
    return parseExactly(text);
  } catch {
    return text;
  }
}
