// Between what is typed into a field and the value that a schema wants. What does not fit is sent as typed,
// so that the service, which knows the rules, is the one to explain.

import { isMapping, parseOrText } from "../lib/json.js";
import { ofType, takesAnything, variants } from "./schema.js";

export function fromText(schema, text) {
  if (text === "") return undefined;
  const parsed = parseOrText(text);
  const list = ofType(schema, "array");
  if (list && Array.isArray(parsed)) return parsed;
  if (list && (text.includes(",") || !ofType(schema, "integer", "number", "string"))) {
    const items = text.split(",").map((item) => item.trim());
    return items.filter(Boolean).map((item, index) => fromText(list.items ?? list.prefixItems[index] ?? {}, item));
  }
  const onlyText = variants(schema).every(({ type }) => type === "string" || type === "null");
  return onlyText || (!takesAnything(schema) && (Array.isArray(parsed) || isMapping(parsed))) ? text : parsed;
}

/** The plainest spelling that reads back as the same value. */
export function toText(schema, value) {
  if (value === undefined) return "";
  const json = JSON.stringify(value);
  const plain = Array.isArray(value) ? value.map((item) => toText({}, item)).join(", ") : value;
  if (typeof plain !== "string" || (takesAnything(schema) && plain.includes("\r"))) return json; // no field keeps a CR
  return value === "" || JSON.stringify(fromText(schema, plain)) === json ? plain : json;
}
