// Putting the service's complaints beside the fields that they are about.

import { h } from "../lib/dom.js";
import { prose } from "../parts/widgets.js";

export function clearFaults(scope) {
  for (const fault of scope.querySelectorAll(".fault")) fault.remove();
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

function attach(owner, { detail }) {
  const field = owner.matches(".source") ? owner.firstElementChild : owner;
  const control = field.querySelector(":scope > :is(input, select)");
  const message = h("p.fault", { role: "alert", id: `${field.dataset.pointer}:fault` }, prose(detail));
  if (control) control.ariaInvalid = "true";
  (control ?? field.firstElementChild).after(message);
  for (let fold = field.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
}
