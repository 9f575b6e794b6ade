// Writes YAML. Reading it is left to the service.

import { isMapping } from "./json.js";

const PLAIN = /^[A-Za-z_/]([\w./{}@-]|:(?=\/))*$/;
const KEYWORD = /^(true|false|null|yes|no|on|off|y|n)$/i;

export const toYaml = (value) => `${lines(value).join("\n")}\n`;

function lines(value) {
  if (!isBlock(value)) return [inline(value)];
  if (Array.isArray(value)) return value.flatMap((item) => lines(item).map((line, at) => (at ? "  " : "- ") + line));
  return Object.entries(value).flatMap(([key, item]) =>
    isBlock(item) ? [`${inline(key)}:`, ...lines(item).map((line) => `  ${line}`)] : `${inline(key)}: ${inline(item)}`,
  );
}

const isBlock = (value) => (Array.isArray(value) || isMapping(value)) && Object.keys(value).length > 0;

function inline(value) {
  if (typeof value !== "string") return JSON.stringify(value);
  if (PLAIN.test(value) && !KEYWORD.test(value)) return value;
  if (/^[ -~]*$/.test(value)) return `'${value.replaceAll("'", "''")}'`; // leaves a regular expression readable
  // YAML takes these for line breaks or refuses them, and JSON does not escape them.
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g, escaped);
}
