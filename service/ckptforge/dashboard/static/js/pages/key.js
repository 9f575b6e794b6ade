// Asks for an API key.

import { apiKey } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { prose } from "../parts/widgets.js";

export function keyPage({ root, onEntered }) {
  document.title = "API key · ckptforge";
  const wasRefused = apiKey.get() !== null;
  apiKey.forget();
  document.getElementById("forget-key").hidden = true;
  const key = h("input", { id: "key", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const remember = h("input", { type: "checkbox" });

  function onsubmit(event) {
    event.preventDefault();
    apiKey.set(key.value.trim(), remember.checked);
    onEntered();
  }

  root.append(
    h(
      "form.card.key",
      { onsubmit },
      h("h1", "Enter an API key"),
      h("p.muted", prose("Ask whoever runs this service for one. `ckptforge keys add NAME` makes it.")),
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
