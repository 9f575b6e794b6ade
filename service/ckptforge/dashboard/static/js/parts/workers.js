// The live workers, and the queue that they take from.

import { h } from "../lib/dom.js";
import { card, facts, prose } from "./widgets.js";

const QUEUE_NAMES = { auto: "Any device", cpu: "CPU", cuda: "GPU" };

export function workersCard(workers) {
  const busy = workers.filter((worker) => worker.job_id).length;
  if (!workers.length) {
    return card(
      "Workers",
      null,
      h("p.padded.muted", prose("None is running, so jobs wait. Start one with `ckptforge worker`.")),
    );
  }
  return card("Workers", `${busy} of ${workers.length} busy`, h("ul.workers", workers.map(workerRow)));
}

function workerRow(worker) {
  const state = worker.job_id
    ? h("a.status", { "data-status": "running", href: `#/jobs/${worker.job_id}`, title: worker.job_id }, "Busy")
    : h("span.status", "Idle");
  return h(
    "li",
    { "data-key": worker.id },
    h("strong.clipped", { title: worker.id }, worker.host),
    state,
    h("p.muted.clipped", { title: worker.device_name }, h("span.chip", worker.device), " ", worker.device_name),
  );
}

export function queueCard(queued) {
  const counts = Object.entries(QUEUE_NAMES).map(([device, name]) => [name, String(queued[device] ?? 0)]);
  const total = Object.values(queued).reduce((sum, count) => sum + count, 0);
  return card("Queue", total ? `${total} waiting` : "Empty", facts(counts, "figures"));
}
