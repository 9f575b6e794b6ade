// The live workers, and the queue that they take from.

import { secondsSince } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { wholeDuration } from "../lib/format.js";
import { card, facts, prose } from "./widgets.js";

const QUEUE_NAMES = { auto: "Any device", cpu: "CPU", cuda: "GPU" };
const LONGEST_SILENCE_SECONDS = 12; // a worker checks in every five
const MOST_IN_A_CARD = 6;

export const NO_WORKER = "None is running, so jobs wait. Start one with `ckptforge worker`.";

export const busyCount = (workers) => `${workers.filter(({ busy }) => busy).length} of ${workers.length} busy`;

export function workerBadge(worker) {
  const silence = secondsSince(worker.seen_at);
  if (silence > LONGEST_SILENCE_SECONDS) {
    return h("span.status", { "data-status": "silent" }, `Silent for ${wholeDuration(silence)}`);
  }
  if (!worker.busy) return h("span.status", "Idle");
  return h("a.status", { "data-status": "running", href: worker.job_id && `#/jobs/${worker.job_id}` }, "Busy");
}

export const deviceOf = (worker) =>
  h("p.muted.clipped", { title: worker.device_name }, h("span.chip", worker.device), " ", worker.device_name);

export function workersCard(workers) {
  if (!workers.length) return card("Workers", null, h("p.padded.muted", prose(NO_WORKER)));
  const rows = workers
    .slice(0, MOST_IN_A_CARD)
    .map((worker) => h("li", { "data-key": worker.id }, h("code", worker.id), workerBadge(worker), deviceOf(worker)));
  const more = workers.length > rows.length && h("footer", h("a", { href: "#/workers" }, `All ${workers.length}`));
  return card("Workers", busyCount(workers), h("ul.workers", rows), more);
}

export function queueCard(queued) {
  const counts = Object.entries(QUEUE_NAMES).map(([device, name]) => [name, String(queued[device] ?? 0)]);
  const total = Object.values(queued).reduce((sum, count) => sum + count, 0);
  return card("Queue", total ? `${total} waiting` : "Empty", facts(counts, "figures"));
}
