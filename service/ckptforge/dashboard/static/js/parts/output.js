// A job's output after the job: whether it is still there, sharing, deleting and replacing it.

import { post, Problem, remove } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { counted, moment, size } from "../lib/format.js";
import { ask } from "./dialog.js";
import { button, codeBlock, copyButton, prose } from "./widgets.js";

const DAY = 86_400;
const LIFETIMES = { "1 hour": 3600, "1 day": DAY, "7 days": 7 * DAY, "30 days": 30 * DAY };
const HEADLINES = {
  changed: "Output changed",
  replaced: "Output replaced",
  deleting: "Output being deleted",
  gone: "Output deleted",
  unknown: "Output not checked",
};

/** A store that does not answer says nothing about the rest of the page, so its refusal is one more state. */
export async function readOutput(read, job) {
  try {
    return await read(`v1/jobs/${job.id}/output`);
  } catch (problem) {
    if (!(problem instanceof Problem) || problem.isOutage) throw problem;
    return { state: "unknown", detail: problem.message };
  }
}

export const outputTag = ({ state }) =>
  state === "present" ? h("span.tag", "Output in place") : h("span.tag.amiss", HEADLINES[state]);

export function outputBar(output, actions) {
  if (output.state === "present") return inPlace(output, actions);
  const successor = output.replaced_by?.job_id;
  return h(
    "div.notice.warning.with-action",
    h("div", h("strong", HEADLINES[output.state]), h("p", prose(output.detail))),
    successor && h("a.button.small", { href: `#/jobs/${successor}` }, "Open its successor"),
    ["changed", "deleting"].includes(output.state) && button("Delete the rest", actions.delete, { class: "small" }),
  );
}

function inPlace({ uri }, actions) {
  const tools = h(
    "div.actions",
    copyButton(uri, "the output's location"),
    button("Share", actions.share, { class: "small" }),
    button("Delete", actions.delete, { class: "small danger" }),
  );
  return h("div.card.place", h("strong", "The model is at"), h("p.mono", uri), tools);
}

export function askToDelete(signal, job, onDeleted) {
  const { files, stats } = job.result;
  const content = [
    h("p.mono", job.recipe.output.uri),
    h("p", `This removes ${counted(files.length, "file")}, ${size(stats.bytes_written)}, and cannot be undone.`),
    h("p.muted", "Only what this job wrote is removed. Links to it stop working. The job and its recipe stay."),
  ];
  ask(signal, "Delete this output?", ["Delete the output", { class: "danger" }], content, async (close) => {
    await remove(`v1/jobs/${job.id}/output`);
    close();
    onDeleted();
  });
}

/** Since the job was submitted, another may have written a model there. */
export function askToReplace(signal, job, retry) {
  const content = [
    h("p.mono", job.recipe.output.uri),
    h("p", prose("This job has `if_exists: replace`. Whichever model is there now will be lost.")),
  ];
  ask(signal, "Replace what is there?", ["Run and replace", { class: "danger" }], content, retry);
}

export function askToShare(signal, job, onShared) {
  const options = Object.entries(LIFETIMES).map(([name, value]) =>
    h("option", { value, selected: value === DAY }, name),
  );
  const [lifetime, made] = [h("select", { id: "lifetime" }, options), h("div.stack")];
  const content = [
    h("p.muted", "Whoever has the link and can reach this service can download the whole model, with no key."),
    h("div.field", h("label", { for: "lifetime" }, "Expires after"), lifetime),
    made,
  ];
  ask(signal, "Share this model", ["Make a link", { class: "primary" }], content, async () => {
    const link = await post(`v1/jobs/${job.id}/share`, {
      body: JSON.stringify({ expires_in: Number(lifetime.value) }),
    });
    const url = new URL(`.${link.url}`, location).href;
    const until = h("p.muted", `A tar archive, until ${moment(link.expires_at)}`);
    update(made, h("div.snippet", until, copyButton(url, "the link"), codeBlock(url, "The link")));
    onShared();
  });
}
