// A question that must be answered before anything else on the page.

import { h } from "../lib/dom.js";
import { refusals } from "./refusals.js";
import { button } from "./widgets.js";

/** Its main button runs `action(close)`. It goes when the user leaves the page. */
export function ask(signal, title, [label, kind], content, action) {
  const refusal = refusals(signal, "div");
  const close = () => dialog.close();
  const act = refusal.attempted(() => action(close));
  const buttons = h("div.actions", button("Close", close), button(label, act, kind));
  const attributes = { "aria-label": title, onclose: () => dialog.remove() };
  const dialog = h("dialog.card", attributes, h("h2", title), content, refusal.element, buttons);
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
