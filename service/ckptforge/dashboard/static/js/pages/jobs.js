// The list of jobs, beside the workers and the queue. Filters and the page are part of the address.

import { PRESETS } from "../form/presets.js";
import { isFinished } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { ago, capitalized, duration, moment, secondsBetween, shortName, size } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import { progressBar, waitingReason } from "../parts/progress.js";
import { emptyState, errorNotice, labelLinks, prose, statusBadge } from "../parts/widgets.js";
import { queueCard, workersCard } from "../parts/workers.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "canceled"];

export function jobsPage({ root, signal, query }) {
  document.title = "Jobs · ckptforge";
  // The address holds every page's cursor, so that "Newer" can go back; the service needs only the last.
  const asked = changed(query, { after: query.getAll("after").slice(-1), results: ["false"] });

  async function look(read) {
    const page = await read(`v1/jobs?${asked}`);
    const workers = await read("v1/workers");
    update(
      root,
      h("div.heading", h("h1", "Jobs"), h("a.button.primary", { href: "#/new" }, "New job")),
      h(
        "div.columns.with-sidebar",
        h(
          "section.card",
          { "aria-label": "Jobs" },
          filters(query),
          page.data.length ? table(page.data) : nothing(query),
          pager(page, query),
        ),
        h("div.stack", workersCard(workers.data), queueCard(workers.queued)),
      ),
    );
    return page.data.every(isFinished) ? 3 : 1;
  }

  poll(signal, look, (problem) => update(root, errorNotice(problem), h("p", h("a", { href: "#/" }, "Show all jobs"))));
}

function changed(query, changes) {
  const result = new URLSearchParams(query);
  for (const [name, values] of Object.entries(changes)) {
    result.delete(name);
    for (const value of values) result.append(name, value);
  }
  return result;
}

const address = (query, changes) => `#/?${changed(query, { after: [], ...changes })}`;

function filters(query) {
  const tabs = [null, ...STATUSES].map((status) => {
    const href = address(query, { status: status ? [status] : [] });
    return h("a", { href, "aria-current": query.get("status") === status && "true" }, capitalized(status ?? "all"));
  });
  const labels = [...query]
    .filter(([name]) => name.startsWith("metadata."))
    .map(([name, value]) =>
      h(
        "a.chip",
        { href: address(query, { [name]: [] }), title: "Remove this filter" },
        `${name.slice("metadata.".length)}=${value} ×`,
      ),
    );
  return h("header", h("nav.tabs", { "aria-label": "Filter by status" }, tabs), h("div.chips", labels));
}

function table(jobs) {
  const headings = ["Status", "Job", "Progress", "Created"].map((name) => h("th", { scope: "col" }, name));
  return h("table.jobs", h("thead", h("tr", headings)), h("tbody", jobs.map(row)));
}

function row(job) {
  const { source, steps, output } = job.recipe;
  const work = [...steps.map((step) => step.op), output.dtype, output.format].filter(Boolean).join(" → ");
  const name = h("a.clipped", { href: `#/jobs/${job.id}`, title: source.uri }, shortName(source.uri));
  return h(
    "tr",
    { "data-key": job.id },
    h("td", statusBadge(job)),
    h(
      "td",
      h("div.job-name", name, job.dry_run && h("span.tag", "Preview"), labelLinks(job).slice(0, 2)),
      h("p.muted.clipped", { title: output.uri }, work),
    ),
    h("td", state(job)),
    h("td.muted", h("time", { datetime: job.created_at, title: moment(job.created_at) }, ago(job.created_at))),
  );
}

function state(job) {
  if (job.status === "running") return progressBar(job);
  if (job.status === "queued") return h("p.muted", prose(waitingReason(job)));
  if (job.status === "failed") {
    const { code, message } = job.error;
    return [h("code.code-name", code), h("p.muted.clipped", { title: message }, message)];
  }
  const took = job.started_at && duration(secondsBetween(job.started_at, job.finished_at));
  if (job.status === "canceled") return h("p.muted", took ? `Stopped after ${took}` : "Never started");
  return job.dry_run ? h("p.muted", `Planned in ${took}`) : h("p", `${size(job.progress.bytes_total)} in ${took}`);
}

function pager({ data, has_more: hasMore }, query) {
  const cursors = query.getAll("after");
  const link = (label, after) =>
    h("a.button.small", { href: after && address(query, { after }), "aria-disabled": !after && "true" }, label);
  if (!hasMore && !cursors.length) return null;
  return h(
    "footer",
    h("span.muted", `Page ${cursors.length + 1}`),
    link("Newer", cursors.length > 0 && cursors.slice(0, -1)),
    link("Older", hasMore && [...cursors, data.at(-1).id]),
  );
}

function nothing(query) {
  if (query.size) return emptyState("No jobs match", h("p", h("a", { href: "#/" }, "Show all jobs")));
  const starts = Object.entries(PRESETS).map(([name, { title, summary }]) =>
    h("a.preset", { href: `#/new?preset=${name}` }, h("strong", title), h("span.muted", summary)),
  );
  return emptyState(
    "No jobs yet",
    h("p.muted", "Start from one of these. You can preview what a job would do before it writes anything."),
    h("div.presets", starts),
    h("p.muted", prose("Or from a terminal: `ckptforge submit SOURCE OUTPUT --wait`")),
  );
}
