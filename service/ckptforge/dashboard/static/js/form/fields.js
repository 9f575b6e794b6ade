// Form fields made from JSON Schema.
//
// Each takes a slot: {name, pointer, schema, value, set, required, example}. `pointer` is where the service's
// errors will point, and `set` stores a new value, with undefined for "not given".

import { h } from "../lib/dom.js";
import { isMapping } from "../lib/json.js";
import { button, prose } from "../parts/widgets.js";
import { ofType, recordOf, shorthandOf, variants } from "./schema.js";
import { fromText, toText } from "./text.js";

const PLAIN_INPUT = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

export function field(slot) {
  const list = ofType(slot.schema, "array");
  const choices = variants(slot.schema).filter(({ type }) => type !== "null");
  if (shorthandOf(slot.schema)) return shorthandField(slot);
  if (recordOf(slot.schema)) return group(slot, h("div.fields", slotsOf(slot).map(field)));
  if (ofType(slot.schema, "object")) return mappingField(slot);
  if (list?.items?.enum) return group(slot, checkboxes(slot, list.items.enum));
  if (list?.items && recordOf(list.items)) return listField(slot, list.items);
  if (choices.length === 1 && choices[0].enum) return labelled(slot, select(slot, choices[0].enum));
  if (choices.length === 1 && choices[0].type === "boolean") {
    return slot.schema.default === false ? switchField(slot) : labelled(slot, select(slot, [true, false]));
  }
  return labelled(slot, textInput(slot));
}

/** A slot for each field of a record, except those that have only one possible value. */
export function slotsOf(slot) {
  const record = recordOf(slot.schema);
  const shorthand = shorthandOf(slot.schema);
  const values = isMapping(slot.value) ? slot.value : shorthand && slot.value ? { [shorthand]: slot.value } : {};
  const example = record.examples?.[0] ?? slot.example;
  return Object.entries(record.properties)
    .filter(([, schema]) => !("const" in schema))
    .map(([name, schema]) => ({
      name,
      schema,
      pointer: `${slot.pointer}/${name}`,
      value: values[name],
      required: record.required?.includes(name),
      example: isMapping(example) ? example[name] : undefined,
      set(value) {
        values[name] = value;
        slot.set(values);
      },
    }));
}

/** Fields that are seldom needed. They are made on opening, since a source's `base` is a source again. */
export function folded(title, slots) {
  const fill = () => details.children.length === 1 && details.append(h("div.fields", slots.map(field)));
  const isUsed = slots.some(({ value }) => value !== undefined);
  const details = h("details.wide", { open: isUsed, ontoggle: fill }, h("summary", title));
  if (isUsed) fill();
  return details;
}

function hint({ schema, pointer }) {
  return schema.description && h("p.hint", { id: `${pointer}:hint` }, prose(schema.description));
}

function labelled(slot, control) {
  control.id = slot.pointer;
  control.setAttribute("aria-describedby", `${slot.pointer}:hint ${slot.pointer}:fault`);
  control.ariaRequired = slot.required ? "true" : null;
  const label = h("label", { for: slot.pointer, "data-required": slot.required }, slot.name);
  return h("div.field", { "data-pointer": slot.pointer }, label, control, hint(slot));
}

function group(slot, ...content) {
  const legend = h("legend", { "data-required": slot.required }, slot.name);
  return h("fieldset.field.wide", { "data-pointer": slot.pointer }, legend, hint(slot), content);
}

function textInput({ schema, value, set, example, required }, label) {
  const sample = example ?? (schema.anyOf?.[0] ?? schema).examples?.[0];
  const isList = ofType(schema, "array") && !ofType(schema, "integer");
  const fallback = toText(schema, schema.default ?? undefined) || (isList ? "comma-separated" : "");
  const placeholder = sample === undefined ? fallback : `e.g. ${toText(schema, sample)}`;
  const onEmpty = required && ofType(schema, "string") ? "" : undefined; // `rename` may replace with nothing
  const oninput = ({ target }) => set(target.value ? fromText(schema, target.value) : onEmpty);
  return h("input", { ...PLAIN_INPUT, value: toText(schema, value), placeholder, oninput, "aria-label": label });
}

function select({ schema, value, set, required }, choices) {
  const unset = required ? "Choose…" : (schema.default ?? null) === null ? "default" : String(schema.default);
  const others = choices.filter((choice) => choice !== schema.default);
  const options = others.map((choice) => h("option", { selected: choice === value }, String(choice)));
  const oninput = ({ target }) => set(others[target.selectedIndex - 1]);
  return h("select", { oninput }, h("option", unset), options);
}

function switchField(slot) {
  const oninput = ({ target }) => slot.set(target.checked || undefined);
  const box = h("input", { type: "checkbox", checked: slot.value === true, oninput });
  return h("div.field.switch", { "data-pointer": slot.pointer }, h("label.check", box, slot.name), hint(slot));
}

function checkboxes({ value = [], set }, choices) {
  const oninput = () => set(choices.filter((_, index) => boxes[index].checked));
  const boxes = choices.map((choice) => h("input", { type: "checkbox", checked: value.includes(choice), oninput }));
  return h(
    "div.checks",
    boxes.map((box, index) => h("label.check", box, choices[index])),
  );
}

function shorthandField(slot) {
  const slots = slotsOf(slot);
  const main = slots.find(({ name }) => name === shorthandOf(slot.schema));
  const schema = { ...main.schema, description: slot.schema.description ?? main.schema.description };
  const shown = { ...main, name: slot.name, schema, required: slot.required, example: slot.example };
  const options = folded(
    `How to read ${slot.name}`,
    slots.filter((other) => other !== main),
  );
  return h(
    "div.wide.source",
    { "data-pointer": slot.pointer },
    labelled(shown, textInput({ ...shown, required: false })),
    options,
  );
}

/** Rows that can be added and removed. `draw(item, index, replace)` makes one. */
function rows(slot, items, blank, draw, store) {
  const holder = h("div.rows");
  const add = button("Add", () => change(() => items.push(blank()), items.length), {
    class: "small",
    "aria-label": `Add to ${slot.name}`,
  });

  function redraw() {
    const row = (item, index) => {
      const replace = (value) => {
        items[index] = value;
        store(items);
      };
      const remove = () => change(() => items.splice(index, 1), index);
      const label = `Remove row ${index + 1} of ${slot.name}`;
      return h("div.row", draw(item, index, replace), button("×", remove, { class: "quiet", "aria-label": label }));
    };
    holder.replaceChildren(...items.map(row), add);
  }

  function change(edit, index) {
    edit();
    store(items);
    redraw();
    (holder.children[index].querySelector("input") ?? add).focus();
  }

  if (slot.required && !items.length) items.push(blank());
  redraw();
  return group(slot, holder);
}

function listField(slot, schema) {
  const draw = (value, index, set) =>
    field({
      name: `${slot.name} ${index + 1}`,
      pointer: `${slot.pointer}/${index}`,
      schema,
      value,
      set,
      example: slot.example?.[0],
    });
  return rows(slot, [...(slot.value ?? [])], () => ({}), draw, slot.set);
}

function mappingField(slot) {
  const schema = ofType(slot.schema, "object").additionalProperties;
  const samples = Object.entries(slot.example ?? {})[0] ?? [];
  const draw = (pair, index, replace) =>
    ["key", "value"].map((part, place) => {
      const set = (value) => replace(Object.assign(pair, { [place]: value }));
      const partSlot = {
        schema: place ? schema : { type: "string" },
        value: pair[place],
        set,
        example: samples[place],
      };
      const input = textInput(partSlot, `${slot.name} ${part} ${index + 1}`);
      input.placeholder ||= part;
      return input;
    });
  const store = (pairs) => {
    const given = pairs.filter(([key, value]) => key !== undefined || value !== undefined);
    slot.set(Object.fromEntries(given.map(([key = "", value = ""]) => [key, value])));
  };
  return rows(slot, Object.entries(slot.value ?? {}), () => [], draw, store);
}
