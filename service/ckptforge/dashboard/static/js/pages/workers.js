// Every live worker, by host, with the job and the files that it is on.

import { h, update } from "../lib/dom.js";
import { ago, moment } from "../lib/format.js";
import { nameOf } from "../lib/jobs.js";
import { poll } from "../lib/poll.js";
import { runLinks } from "../parts/chips.js";
import { progressBar } from "../parts/progress.js";
import { card, emptyState, errorNotice, prose } from "../parts/widgets.js";
import { busyCount, deviceOf, NO_WORKER, queueCard, workerBadge } from "../parts/workers.js";

export function workersPage({ root, signal }) {
  document.title = "Workers · ckptforge";

  async function look(read) {
    const asked = [read("v1/workers"), read("v1/jobs?status=running&results=false&limit=200")];
    const [{ data: workers, queued }, running] = await Promise.all(asked);
    const jobs = new Map(running.data.map((job) => [job.id, job]));
    const hosts = [...Map.groupBy(workers, ({ host }) => host)].map(([host, own]) => {
      const rows = own.map((worker) => row(worker, jobs.get(worker.job_id)));
      return card(host, busyCount(own), h("ul.at-work", rows));
    });
    const none = h("div.card", emptyState("No workers", h("p.muted", prose(NO_WORKER))));
    update(
      root,
      h("div.heading", h("h1", "Workers"), hosts.length > 1 && h("p.muted", busyCount(workers))),
      h("div.columns.with-sidebar", h("div.stack", hosts.length ? hosts : none), queueCard(queued)),
    );
    return workers.some(({ busy }) => busy) ? 1 : 3;
  }

  poll(signal, look, (problem) => update(root, errorNotice(problem)));
}

function row(worker, job) {
  const started = h("p.muted", { title: moment(worker.started_at) }, `Started ${ago(worker.started_at)}`);
  return h(
    "li",
    { "data-key": worker.id },
    h("div", h("p.chips", h("h3", h("code", worker.id)), workerBadge(worker)), deviceOf(worker), started),
    job ? work(worker, job) : h("p.muted", worker.busy && !worker.job_id && "On a job of another key."),
  );
}

function work(worker, job) {
  const link = h("a", { href: `#/jobs/${job.id}` }, nameOf(job));
  const files = worker.files.map((name) => h("span.chip", name));
  return h(
    "div",
    h("p.chips", job.worker !== worker.id && h("span.muted", "Helps with"), link, runLinks(job)),
    progressBar(job),
    files.length > 0 && h("p.chips", h("span.muted", "Writing"), files),
  );
}
