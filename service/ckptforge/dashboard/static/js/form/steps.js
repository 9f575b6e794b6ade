// The recipe's list of steps. All that it knows of any step comes from the schema.

import { h } from "../lib/dom.js";
import { button, card } from "../parts/widgets.js";
import { field, folded, slotsOf } from "./fields.js";
import { stepSchemas } from "./schema.js";

export function stepsCard(slot) {
  const schemas = stepSchemas(slot.schema.items);
  const steps = [...(slot.value ?? [])];
  const list = h("ol.steps");
  const choice = h(
    "select",
    { "aria-label": "Step to add" },
    Object.keys(schemas).map((op) => h("option", op)),
  );
  const meaning = h("p.hint");
  const explain = () => (meaning.textContent = schemas[choice.value].description);
  choice.onchange = explain;

  /** Takes `count` steps out at `index` and puts `others` there; then the step at `focused` gets the focus. */
  function splice(index, count, others, focused) {
    steps.splice(index, count, ...others);
    slot.set(steps);
    redraw();
    (list.children[focused] ?? choice).focus();
  }

  function stepEditor(step, index) {
    const [schema, pointer] = [schemas[step.op], `${slot.pointer}/${index}`];
    const slots = slotsOf({ schema, pointer, value: step, set: () => slot.set(steps) });
    const isMain = ({ required, example }) => required || example !== undefined;
    const swap = (first, focused) => splice(first, 2, [steps[first + 1], steps[first]], focused);
    const tool = (sign, label, action, disabled) =>
      button(sign, action, { class: "quiet small", "aria-label": label, title: label, disabled });
    return h(
      "li",
      { tabindex: -1, role: "group", "aria-label": `Step ${index + 1}`, "data-pointer": pointer },
      h(
        "header",
        h("span.marker", String(index + 1)),
        h("div", h("h3", h("code", step.op)), h("p.hint", schema.description)),
        tool("↑", "Move up", () => swap(index - 1, index - 1), index === 0),
        tool("↓", "Move down", () => swap(index, index + 1), index === steps.length - 1),
        tool("×", "Remove", () => splice(index, 1, [], index)),
      ),
      h(
        "div.fields",
        slots.filter(isMain).map(field),
        folded(
          "More settings",
          slots.filter((other) => !isMain(other)),
        ),
      ),
    );
  }

  const redraw = () => list.replaceChildren(...steps.map(stepEditor));
  const add = button("Add step", () => splice(steps.length, 0, [{ op: choice.value }], steps.length));
  redraw();
  explain();
  return card("Steps", "Applied in order", list, h("div.add-step", choice, add, meaning));
}
