// Putting the service's complaints beside the fields that they are about.

import { h } from "../lib/dom.js";
import { lineOf } from "../lib/yaml.js";
import { prose } from "../parts/widgets.js";

export function clearFaults(scope) {
  for (const fault of scope.querySelectorAll(".fault:not(.repeated)")) fault.remove();
  for (const control of scope.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
}

/** Each fault goes to the innermost field on its pointer. Returns those that have no field. */
export function showFaults(form, faults) {
  const fields = [...form.querySelectorAll("[data-pointer]")];
  const homeless = [];
  let first;
  for (const fault of faults) {
    const field = fields.findLast(({ dataset }) => `${fault.pointer}/`.startsWith(`${dataset.pointer}/`));
    if (field) first ??= field;
    if (field) attach(field, fault);
    else homeless.push(fault);
  }
  if (first) (first.querySelector("[aria-invalid]") ?? first).focus();
  return homeless;
}

function attach(owner, fault) {
  const field = owner.matches(".source") ? owner.firstElementChild : owner;
  const control = field.querySelector(":scope > :is(input, select, textarea)");
  const detail = field.dataset.pointer === "/recipe" ? locatedIn(control, fault) : fault.detail;
  const message = h("p.fault", { role: "alert", id: `${field.dataset.pointer}:fault` }, prose(detail));
  if (control) control.ariaInvalid = "true";
  (control ?? field.firstElementChild).after(message);
  for (let fold = field.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
}

/** Selects the line of a recipe's text that a fault is about, and returns its detail with that place. */
function locatedIn(area, { pointer, detail }) {
  const path = pointer.split("/").slice(2);
  const lines = area.value.split("\n");
  const number = path.length ? lineOf(lines, path) : Number(detail.match(/ at line (\d+):/)?.[1]);
  if (number && !area.ariaInvalid) {
    const end = lines.slice(0, number).join("\n").length;
    area.setSelectionRange(end - (lines[number - 1] ?? "").length, end);
  }
  if (!path.length) return detail;
  return `${number ? `Line ${number}, ` : ""}\`${path.join(".")}\`: ${detail}`;
}
