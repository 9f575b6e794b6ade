// A recipe from source through steps to output, with what each step changed.

import { h } from "../lib/dom.js";
import { counted, size } from "../lib/format.js";
import { isMapping } from "../lib/json.js";

const SHOWN_UNFOLDED = 5;
const CHANGES = ["changed", "renamed", "added", "removed"];

/** `recipe` is in its short form. `outcome` is the manifest or plan, if there is one yet. */
export function pipeline(recipe, outcome, error) {
  const { uri: source, ...reading } = isMapping(recipe.source) ? recipe.source : { uri: recipe.source };
  const { uri: output, ...writing } = recipe.output ?? {};
  if (Number.isInteger(writing.max_shard_size)) writing.max_shard_size = size(writing.max_shard_size);
  const blamed = stepAtFault(error);
  const steps = (recipe.steps ?? []).map(({ op, ...fields }, index) => {
    const report = outcome?.steps[index];
    return stage(String(index + 1), index === blamed, op, report?.summary, settings(fields), report && changes(report));
  });
  return h(
    "ol.pipeline",
    stage(
      "",
      false,
      "Source",
      outcome && `${outcome.source_format} · ${amount(outcome.sources)}`,
      place(source),
      settings(reading),
    ),
    steps,
    stage(
      "",
      false,
      "Output",
      outcome && amount(outcome.files),
      place(output),
      settings({ ...writing, verify: recipe.verify, allow: recipe.allow }),
    ),
  );
}

/** The index of the step that an error's message starts by naming. */
export function stepAtFault(error) {
  const number = error?.message.match(/^Step (\d+) \(/)?.[1];
  return number && number - 1;
}

function stage(number, hasFailed, title, summary, ...content) {
  const heading = h(
    "div.stage-heading",
    h("h3", number ? h("code", title) : title),
    summary && h("span.muted", summary),
  );
  return h("li", { "data-failed": hasFailed }, h("span.marker", number), h("div.stage", heading, content));
}

const place = (uri) => uri && h("p.mono", uri);

const amount = (files) => `${counted(files.length, "file")}, ${size(files.reduce((sum, file) => sum + file.size, 0))}`;

function settings(fields) {
  const shown = Object.entries(fields).filter(([, value]) => value !== undefined);
  const chips = shown.map(([name, value]) => h("span.chip", h("span.muted", `${name} `), spelled(value)));
  return chips.length > 0 && h("p.chips", chips);
}

function spelled(value) {
  if (Array.isArray(value)) return value.map(spelled).join(", ");
  if (isMapping(value) && value.uri) {
    const { uri, ...how } = value;
    return [uri, ...Object.entries(how).map(([name, item]) => `${name} ${spelled(item)}`)].join(" · ");
  }
  return typeof value === "string" ? value : JSON.stringify(value);
}

function changes(report) {
  const rows = [
    ...CHANGES.flatMap((change) => report[change].map((name) => [change, name])),
    ...report.files.map((name) => ["updated", name]),
  ];
  const items = rows.map(([change, name]) => h("li", h("span", { "data-change": change }, change), h("code", name)));
  const list = h("ul.changes", items);
  const details = settings(report.details);
  return [
    items.length > SHOWN_UNFOLDED
      ? h("details", h("summary", `${items.length} changes`), list)
      : items.length > 0 && list,
    details && h("details", h("summary", "Details"), details),
  ];
}
