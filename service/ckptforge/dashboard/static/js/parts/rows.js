// What the list of jobs and the steps of a run share.

import { addressWith, currentAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { duration, secondsBetween, size } from "../lib/format.js";
import { progressBar, waitingReason } from "./progress.js";
import { prose } from "./widgets.js";

export function table(kind, headings, rows) {
  const cells = headings.map((name) => h("th", { scope: "col" }, name));
  return h(`table.rows-of.${kind}`, h("thead", h("tr", cells)), h("tbody", rows));
}

/** How far a job is, or what came of it, in a line or two. */
export function standing(job) {
  if (job.status === "running") return progressBar(job);
  if (job.status === "queued") return h("p.muted", prose(waitingReason(job)));
  if (job.status === "failed") {
    const { code, message } = job.error;
    return [h("code.code-name", code), h("p.muted.clamped", { title: message }, prose(message))];
  }
  const took = job.started_at && duration(secondsBetween(job.started_at, job.finished_at));
  if (job.status === "canceled") return h("p.muted", took ? `Stopped after ${took}` : "Never started");
  return job.dry_run ? h("p.muted", `Planned in ${took}`) : h("p", `${size(job.progress.bytes_total)} in ${took}`);
}

export function pager({ data, has_more: hasMore }, query, back, onward) {
  const cursors = query.getAll("after");
  function onclick(event) {
    if (String(currentAddress().query) !== String(query)) event.preventDefault(); // another list is on its way
  }
  const link = (label, after) =>
    h("a.button.small", { href: after && addressWith({ after }), "aria-disabled": !after && "true", onclick }, label);
  if (!hasMore && !cursors.length) return null;
  return h(
    "footer",
    h("span.muted", `Page ${cursors.length + 1}`),
    link(back, cursors.length > 0 && cursors.slice(0, -1)),
    link(onward, hasMore && [...cursors, data.at(-1).id]),
  );
}
