// The ways to send a draft: the buttons, and the same request as a command.

import { apiKey } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalized } from "../lib/format.js";
import { curlCommand } from "../lib/snippets.js";
import { button, card, codeBlock, copyButton } from "../parts/widgets.js";
import { hasUncheckedText } from "./drafts.js";

const CURL_TITLE = "The same request with curl";

const takesAll = (value) =>
  value?.checkpoint === "all" || (value instanceof Object && Object.values(value).some(takesAll));

/** A recipe that reads every checkpoint of a run makes a batch. */
export const routeFor = ({ source, steps } = {}) => (takesAll([source, steps]) ? "v1/batches" : "v1/jobs");

/** `doing` says what the service has been asked and has not answered yet. */
export function launchBar(draft, doing, { preview, run }) {
  const { recipe } = draft.request;
  const danger = hasUncheckedText(draft) ? null : dangerOf(recipe); // the text may name another output by now
  const isBatch = routeFor(recipe) === "v1/batches";
  const promise = isBatch ? "One job for each checkpoint. A preview plans the last." : "A preview writes nothing.";
  return [
    h("p.muted", { role: "status" }, doing ?? danger ?? promise),
    button("Preview", preview),
    button(isBatch ? "Run batch" : "Run job", run, { class: "primary" }),
  ];
}

/** What cannot be undone is said beside the button, since its setting may be folded away or off the screen. */
function dangerOf({ output: { uri, if_exists: ifExists = "error", private: isPrivate } = {} }) {
  const deeds = [ifExists !== "error" && "replaces", isPrivate === false && "makes public"].filter(Boolean);
  if (!uri || !deeds.length) return null;
  return h("span.danger", `${capitalized(deeds.join(" and "))} the model at `, h("code", uri));
}

/** Without a request, it offers to `check` the text that will give one. */
export function curlCard(request, check) {
  if (!request) {
    const promise = h("p.padded.muted", "It appears once the text has been checked.");
    return card(CURL_TITLE, button("Check the text", check, { class: "small" }), promise);
  }
  const command = curlCommand(new URL(routeFor(request.recipe), location).href, request, apiKey.get() !== null);
  return card(CURL_TITLE, copyButton(command, "the curl command"), codeBlock(command, "The curl command"));
}
