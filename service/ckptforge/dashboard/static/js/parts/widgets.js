// Small pieces that every page uses.

import { h } from "../lib/dom.js";
import { capitalized } from "../lib/format.js";
import { silenceOf } from "../lib/jobs.js";

export function card(title, aside, ...content) {
  const header = h("header", h("h2", title), aside && h("div.aside", aside));
  return h("section.card", { "aria-label": title, "data-key": title }, header, content);
}

/** For as long as its action takes, it shows that it is busy and takes no second press. */
export function button(label, action, attributes) {
  async function onclick(event) {
    const element = event.currentTarget;
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      await action(event);
    } finally {
      element.ariaBusy = null;
    }
  }
  return h("button", { type: "button", onclick, ...attributes }, label);
}

export function statusBadge(job) {
  if (silenceOf(job)) return h("span.status", { "data-status": "silent" }, "Stalled");
  const label = job.status === "running" && job.cancel_requested ? "Canceling" : capitalized(job.status);
  return h("span.status", { "data-status": job.status }, label);
}

const QUOTED = /(?<![^\s(])`([^`]+)`(?![\w/])/; // not within a path or a name, where a backtick is the user's

/** A sentence from the service, with its `quoted` parts set as code. */
export const prose = (text) => text.split(QUOTED).map((part, index) => (index % 2 ? h("code", part) : part));

/** Takes a job's error or a refused call. Its message starts with what happened, and goes on to what to do. */
export function errorNotice({ code, message }) {
  const [, cause, rest] = message.match(/^(.+?\.) (?=[A-Z])(.+)$/s) ?? [null, message];
  return h(
    "div.notice.error",
    { role: "alert" },
    h("code.code-name", code),
    h("p", h("strong", prose(cause))),
    rest && h("p", prose(rest)),
  );
}

export function warningsNotice(warnings) {
  const items = warnings.map((warning) => h("li", prose(warning)));
  return (
    items.length > 0 && h("div.notice.warning", h("strong", items.length > 1 ? "Warnings" : "Warning"), h("ul", items))
  );
}

/** A list of [name, value], less the pairs with no value. */
export function facts(pairs, kind = "facts") {
  return h(
    `dl.${kind}`,
    pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd", value))),
  );
}

export const codeBlock = (text, label) => h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);

export function copyButton(text, what) {
  async function copy({ currentTarget }) {
    await writeClipboard(text, currentTarget);
    currentTarget.textContent = "Copied";
    setTimeout(() => (currentTarget.textContent = "Copy"), 1500);
  }
  return button("Copy", copy, { class: "quiet small copy", "aria-label": `Copy ${what}` });
}

async function writeClipboard(text, origin) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP, browsers offer only the old way.
  const holder = h("textarea.unseen", text);
  origin.after(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
  origin.focus();
}

export function emptyState(title, ...content) {
  return h("div.empty", h("h2", title), content);
}
