// The filters of the list. Each lives in the address, so that a search can be bookmarked and sent on.

import { addressWith, changed, currentAddress, lastCursor } from "../lib/address.js";
import { apiKey } from "../lib/api.js";
import { h, PLAIN_INPUT } from "../lib/dom.js";
import { capitalized } from "../lib/format.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "canceled"];
const LABEL = "metadata.";
const IN_FIELDS = ["q", "owner", "from", "to"];
const TYPING_MS = 250;

/** The address has days on the user's own calendar, both included. The service takes moments. */
export function askedOfService(query) {
  const midnight = (name, daysLater) =>
    query.getAll(name).map((day) => {
      const moment = new Date(`${day}T00:00`);
      moment.setDate(moment.getDate() + daysLater);
      return moment.toJSON() ?? day;
    });
  const dates = { from: [], to: [], created_after: midnight("from", 0), created_before: midnight("to", 1) };
  return changed(query, { ...dates, after: lastCursor(query), results: ["false"] });
}

/** Made once, and not redrawn with the list, so that typing is never disturbed. */
export function searchForm() {
  let typing;
  const input = (name, attributes) => h("input", { ...PLAIN_INPUT, name, oninput, ...attributes });
  const labelled = (text, control) => h("label", h("span", text), control);

  function typed() {
    const values = IN_FIELDS.map((name) => [name, [form.elements[name].value.trim()].filter(Boolean)]);
    return Object.fromEntries(values);
  }

  function oninput() {
    clearTimeout(typing);
    form.toggleAttribute("data-typing", true);
    typing = setTimeout(search, TYPING_MS);
  }

  function search() {
    form.removeAttribute("data-typing");
    if (form.isConnected) location.replace(addressWith(typed()));
  }

  function addLabel({ target }) {
    const [, key, value] = target.value.match(/^\s*(.+?)\s*=\s*(.*?)\s*$/) ?? [];
    if (!key) return target.reportValidity();
    target.value = "";
    location.hash = addressWith({ ...typed(), [LABEL + key]: [value] });
  }

  const label = { placeholder: "key=value", pattern: ".+=.*", title: "key=value", oninput: null, onchange: addLabel };
  const form = h(
    "form.search",
    { role: "search" },
    labelled("Search", input("q", { type: "search", placeholder: "A run, path, step, error or id" })),
    labelled("Label", input("label", label)),
    h("label", { hidden: !apiKey.get() }, h("span", "Owner"), input("owner", { placeholder: "a key's name" })),
    labelled("From", input("from", { type: "date" })),
    labelled("To", input("to", { type: "date" })),
  );
  return form;
}

/** After a link or the Back button has changed the address. */
export function fillSearchForm(form) {
  if (form.hasAttribute("data-typing")) return;
  const { query } = currentAddress();
  for (const name of IN_FIELDS) {
    const [control, value] = [form.elements[name], query.get(name) ?? ""];
    if (control.value.trim() !== value) control.value = value;
  }
}

/** A link's attributes. Its address is made again on a click, since other filters may have come after it was drawn. */
const changing = (changes) => ({
  href: addressWith(changes),
  onclick: ({ currentTarget }) => currentTarget.setAttribute("href", addressWith(changes)),
});

/** The tabs by status, and a chip for each filter that has no field. */
export function filterBar(query) {
  const tabs = [null, ...STATUSES].map((status) => {
    const link = changing({ status: status ? [status] : [] });
    return h("a", { ...link, "aria-current": query.get("status") === status && "true" }, capitalized(status ?? "all"));
  });
  const chips = [...query]
    .filter(([name]) => ![...IN_FIELDS, "status", "after"].includes(name))
    .map(([name, value]) => {
      const text = `${name.startsWith(LABEL) ? name.slice(LABEL.length) : name}=${value} ×`;
      return h("a.chip", { ...changing({ [name]: [] }), title: "Remove this filter" }, text);
    });
  return h("header", h("nav.tabs", { "aria-label": "Filter by status" }, tabs), h("div.chips", chips));
}
