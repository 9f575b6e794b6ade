// The list of jobs, beside the workers and the queue.

import { PRESETS } from "../form/presets.js";
import { h, update } from "../lib/dom.js";
import { ago, moment } from "../lib/format.js";
import { hasOwnPlace, isFinished, nameOf, parseJobs } from "../lib/jobs.js";
import { poll } from "../lib/poll.js";
import { labelLinks, ownerLink, runLinks } from "../parts/chips.js";
import { pager, standing, table } from "../parts/rows.js";
import { askedOfService, fillSearchForm, filterBar, searchForm } from "../parts/search.js";
import { emptyState, errorNotice, prose, statusBadge } from "../parts/widgets.js";
import { queueCard, workersCard } from "../parts/workers.js";

const LABELS_IN_A_ROW = 3;

export function jobsPage({ root, signal, query }) {
  document.title = "Jobs · ckptforge";
  if (!root.hasChildNodes()) {
    const heading = h("div.heading", h("h1", "Jobs"), h("a.button.primary", { href: "#/new" }, "New job"));
    root.append(heading, searchForm(), h("div.columns.with-sidebar"));
  }
  const [, form, body] = root.children;
  fillSearchForm(form);

  async function look(read) {
    const asked = [read(`v1/jobs?${askedOfService(query)}`, { parse: parseJobs }), read("v1/workers")];
    const [page, workers] = await Promise.all(asked);
    const rows = page.data.map(row);
    update(
      body,
      h(
        "section.card",
        { "aria-label": "Jobs" },
        filterBar(query),
        rows.length ? table("jobs", ["Status", "Job", "Progress", "Created"], rows) : nothing(query),
        pager(page, query, "Newer", "Older"),
      ),
      h("div.stack", workersCard(workers.data), queueCard(workers.queued)),
    );
    return page.data.every(isFinished) ? 3 : 1;
  }

  poll(signal, look, (problem) => update(body, h("div.stack", errorNotice(problem), allJobs())));
}

const allJobs = () => h("p", h("a", { href: "#/" }, "Show all jobs"));

function row(job) {
  const { source, steps, output } = job.recipe;
  const place = !hasOwnPlace(job) && output.uri;
  const work = [...steps.map(({ op }) => op), output.dtype, output.quantization, output.format, place];
  return h(
    "tr",
    { "data-key": job.id },
    h("td", statusBadge(job)),
    h(
      "td",
      h("a.whole-row", { href: `#/jobs/${job.id}`, title: source.uri }, nameOf(job)),
      h("p.muted.clamped", { title: output.uri }, work.filter(Boolean).join(" → ")),
      h(
        "p.chips",
        job.dry_run && h("span.tag", "Preview"),
        runLinks(job),
        ownerLink(job),
        labelLinks(job).slice(0, LABELS_IN_A_ROW),
      ),
    ),
    h("td", standing(job)),
    h("td.muted", h("time", { datetime: job.created_at, title: moment(job.created_at) }, ago(job.created_at))),
  );
}

function nothing(query) {
  if (query.size) return emptyState("No jobs match", allJobs());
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
