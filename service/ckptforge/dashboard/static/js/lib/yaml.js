// Writes YAML, and finds a place in it. Reading it is left to the service.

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

/** The number of the line on which a path of keys and indices ends, as far as indentation tells. JSON will do too. */
export function lineOf(texts, path) {
  let scope = texts.map((text, index) => ({ text, number: index + 1 })).filter(({ text }) => /^\s*[^#\s]/.test(text));
  let found;
  for (const part of path) {
    const isIndex = /^\d+$/.test(part);
    const column = ({ text }) => text.search(isIndex ? /\S/ : /[^\s-]/);
    const opens = ({ text }) =>
      isIndex ? /^\s*[-{]/.test(text) : text.match(/^[\s-]*["']?(.*?)["']?\s*:/)?.[1] === part;
    const margin = Math.min(...scope.filter(opens).map(column));
    const line = scope.filter((each) => opens(each) && column(each) === margin)[isIndex ? part : 0];
    if (!line) break;
    const end = scope.find((each) => each.number > line.number && column(each) <= margin)?.number ?? Infinity;
    scope = scope.filter(({ number }) => number < end && (isIndex ? number >= line.number : number > line.number));
    found = line.number;
  }
  return found;
}
