// Edits a job request, whose recipe is shown as a form, as YAML or as JSON.

import { post, Problem } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { parseExactly } from "../lib/json.js";
import { formatOfFile } from "../lib/locations.js";
import { toYaml } from "../lib/yaml.js";
import { card } from "../parts/widgets.js";
import { hasUncheckedText } from "./drafts.js";
import { field, folded, slotsOf } from "./fields.js";
import { shortForm } from "./schema.js";
import { stepsCard } from "./steps.js";

const WRITERS = { YAML: toYaml, JSON: (recipe) => `${JSON.stringify(recipe, null, 2)}\n` };
const EXAMPLE = { source: "s3://runs/exp7/checkpoint-500", output: { uri: "s3://models/exp7/{job_id}" } };
export const VIEWS = ["Form", ...Object.keys(WRITERS)];

export function editor(schema, draft, onChange) {
  const slots = slotsOf({ schema, pointer: "", value: draft.request, set: onChange });
  const recipe = slots.find(({ name }) => name === "recipe");
  const settings = slots.filter(({ name }) => !["recipe", "dry_run", "temporary_copy"].includes(name));
  const views = draft.view === "Form" ? recipeForm({ ...recipe, example: EXAMPLE }) : recipeText(draft, onChange);
  return [views, h("div.card.padded", folded("Device, timeout, labels and webhook", settings))];
}

const byName = (slots) => Object.fromEntries(slots.map((slot) => [slot.name, slot]));

function recipeForm(recipe) {
  const slots = slotsOf(recipe).filter(({ name }) => name !== "training"); // only a training hook fills it in
  const { source, steps, output, ...others } = byName(slots);
  const { uri, format, dtype, ...rest } = byName(slotsOf(output));
  const more = folded("More settings", [...Object.values(rest), ...Object.values(others)]);
  return [
    card("Source", null, h("div.padded.fields", field(source))),
    stepsCard(steps),
    card(
      "Output",
      "Default: under the output root",
      h("div.padded.fields", { "data-pointer": output.pointer }, placeAndFormat(uri, format), field(dtype), more),
    ),
  ];
}

/** While the location names one file, its ending decides the format. Afterwards the user's own choice comes back. */
function placeAndFormat(uri, format) {
  let chosen = formatOfFile(uri.value) ? undefined : format.value;
  const formatField = field({ ...format, set: (value) => format.set((chosen = value)) });
  const menu = formatField.querySelector("select");

  function show(place) {
    menu.value = formatOfFile(place) ?? chosen ?? format.schema.default;
    menu.disabled = formatOfFile(place) !== undefined;
  }
  function set(place) {
    uri.set(place);
    format.set(formatOfFile(place) ?? chosen);
    show(place);
  }

  const placeField = field({ ...uri, set });
  placeField.classList.add("wide");
  show(uri.value);
  return [placeField, formatField];
}

function recipeText(draft, onChange) {
  function oninput({ target }) {
    Object.assign(draft, { text: target.value, isChecked: false });
    onChange();
  }
  const text = draft.text ?? WRITERS[draft.view]({ source: "", ...draft.request.recipe });
  const area = h(
    "textarea",
    { "aria-label": "Recipe", rows: 18, spellcheck: "false", autocapitalize: "off", oninput },
    text,
  );
  return card("Recipe", "Either YAML or JSON will do", h("div.padded.field", { "data-pointer": "/recipe" }, area));
}

/** Brings the request up to date with what has been typed, and into its short form. Throws the service's Problem. */
export async function settle(schema, draft) {
  while (hasUncheckedText(draft)) {
    const { text } = draft;
    const recipe = await post("v1/recipes/check", { body: text, parse: parseExactly }).catch(blameTheText);
    if (draft.text !== text) continue; // the user has typed on
    draft.request.recipe = recipe;
    draft.isChecked = true;
  }
  return { recipe: {}, ...shortForm(schema, draft.request) };
}

/** The service saw only the recipe, so its pointers start there, and a fault of syntax has none. */
function blameTheText(problem) {
  if (problem instanceof Problem && problem.status === 422) {
    const faults = problem.faults.length ? problem.faults : [{ pointer: "", detail: problem.message }];
    problem.faults = faults.map(({ pointer, detail }) => ({ pointer: `/recipe${pointer}`, detail }));
  }
  throw problem;
}
