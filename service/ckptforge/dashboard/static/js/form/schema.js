// Reading the JSON Schema that the service publishes for a job request.

import { isMapping, isSame } from "../lib/json.js";

let definitions;

export async function loadSchema(read) {
  definitions ??= (await read("openapi.json")).components.schemas;
  return definitions.JobRequest;
}

const resolved = (reference) => definitions[reference.split("/").at(-1)];

/** The kinds of value that a schema allows, with references followed and unions flattened. */
export function variants(schema) {
  if (schema.$ref) return variants(resolved(schema.$ref));
  return schema.anyOf?.flatMap(variants) ?? [schema];
}

export const ofType = (schema, ...types) => variants(schema).find((variant) => types.includes(variant.type));

export const takesAnything = (schema) => variants(schema).some((variant) => !variant.type);

/** The schema of a mapping with named fields, if that is allowed. */
export const recordOf = (schema) => variants(schema).find((variant) => variant.properties);

/** The one field that may stand for its whole record, as `uri` does for a source. */
export const shorthandOf = (schema) => ofType(schema, "string") && recordOf(schema)?.required?.[0];

export function stepSchemas(schema) {
  const mapping = Object.entries(schema.discriminator.mapping);
  return Object.fromEntries(mapping.map(([op, reference]) => [op, resolved(reference)]));
}

/** The value as a person would write it: no defaults, and shorthands where they will do. */
export function shortForm(schema, value) {
  if (Array.isArray(value)) return value.map((item) => shortForm(ofType(schema, "array")?.items ?? {}, item));
  const record = isMapping(value) && (schema.discriminator ? stepSchemas(schema)[value.op] : recordOf(schema));
  if (!record) return value;
  const names = new Set([...Object.keys(record.properties), ...Object.keys(value)]);
  const kept = [...names].flatMap((name) => {
    const field = record.properties[name] ?? {};
    const short = shortForm(field, value[name]);
    const isEmpty = (Array.isArray(short) || isMapping(short)) && !Object.keys(short).length;
    const isDefault = "default" in field ? isSame(short, field.default) : short === null;
    return short === undefined || isEmpty || isDefault ? [] : [[name, short]];
  });
  return kept.length === 1 && kept[0][0] === shorthandOf(schema) ? kept[0][1] : Object.fromEntries(kept);
}
