// Asks for an API key.

import { apiKey } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { prose } from "../parts/widgets.js";

let wasRefused = false;

export function keyPage({ root, onEntered }) {
  document.title = "API key · ckptforge";
  wasRefused ||= apiKey.get() !== null; // several calls may be refused at once, and only the first finds the key
  apiKey.forget();
  document.getElementById("forget-key").hidden = true;
  const key = h("input", { id: "key", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const remember = h("input", { type: "checkbox" });

  function onsubmit(event) {
    event.preventDefault();
    wasRefused = false;
    apiKey.set(key.value.trim(), remember.checked);
    onEntered();
  }

  root.append(
    h(
      "form.card.key",
      { onsubmit },
      h("h1", "Enter an API key"),
      h("p.muted", prose("This service takes the keys in its `CKPTFORGE_API_KEYS`. Ask whoever runs it for one.")),
      h(
        "div.field",
        h("label", { for: "key" }, "API key"),
        key,
        wasRefused && h("p.fault", { role: "alert" }, "The service did not accept that key."),
      ),
      h("label.check", remember, "Remember on this device"),
      h("button.primary", "Continue"),
    ),
  );
  key.focus();
}
