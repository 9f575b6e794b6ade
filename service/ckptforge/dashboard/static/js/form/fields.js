// Form fields made from JSON Schema.
//
// Each takes a slot: {name, pointer, schema, value, set, required, example}. `pointer` is where the service's
// errors will point, and `set` stores a new value, with undefined for "not given".

import { h, PLAIN_INPUT } from "../lib/dom.js";
import { isMapping } from "../lib/json.js";
import { button, prose } from "../parts/widgets.js";
import { ofType, recordOf, shorthandOf, takesAnything, variants } from "./schema.js";
import { fromText, toText } from "./text.js";

const MOST_ROWS = 12;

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
  const text = toText(schema, value);
  const takesLines = takesAnything(schema) || text.includes("\n"); // an <input> drops line breaks
  const typed = () => (takesLines ? control.value : control.value.trim());

  function oninput() {
    if (takesLines) control.rows = rowsFor(control.value);
    set(typed() ? fromText(schema, typed()) : onEmpty);
  }
  const attributes = { ...PLAIN_INPUT, placeholder, oninput, "aria-label": label };
  const control = takesLines
    ? h("textarea", { ...attributes, rows: rowsFor(text) }, text)
    : h("input", { ...attributes, value: text, onchange: () => (control.value = typed()) });
  return control;
}

const rowsFor = (text) => Math.min(text.split("\n").length, MOST_ROWS);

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
    redraw();
    store(items);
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
  const pairs = Array.isArray(slot.value) ? slot.value : Object.entries(slot.value ?? {});

  function store() {
    const given = pairs.filter((pair) => pair.some((part) => part !== undefined));
    const whole = given.map(([key = "", value = ""]) => [key, value]);
    // No mapping holds one key twice. Left as a list, both rows are kept, and the service would refuse them.
    slot.set(markRepeats(element, pairs) ? whole : Object.fromEntries(whole));
  }
  const element = rows(slot, pairs, () => [], draw, store);
  markRepeats(element, pairs);
  return element;
}

/** Marks each row whose key an earlier one has, and returns whether there is any. */
function markRepeats(element, pairs) {
  for (const mark of element.querySelectorAll(".repeated")) mark.remove();
  element.querySelectorAll(".row").forEach((row, index) => {
    const [key] = pairs[index];
    const first = pairs.findIndex(([other]) => other === key);
    const message = prose(`Row ${first + 1} sets \`${key}\` already. Remove one of them.`);
    if (key !== undefined && first < index) row.append(h("p.fault.repeated", { role: "alert" }, message));
  });
  return element.querySelector(".repeated") !== null;
}
