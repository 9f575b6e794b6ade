// A training run or a batch: its jobs in the order of their steps.

import { changed, lastCursor } from "../lib/address.js";
import { get, post } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { capitalized, counted, share, size } from "../lib/format.js";
import { hasOutput, isFinished, movementOf, nameOf } from "../lib/jobs.js";
import { poll } from "../lib/poll.js";
import { ownerLink } from "../parts/chips.js";
import { outputTag, readOutput } from "../parts/output.js";
import { linePlot } from "../parts/plot.js";
import { refusals } from "../parts/refusals.js";
import { pager, standing, table } from "../parts/rows.js";
import { button, card, emptyState, errorNotice, facts, prose, statusBadge } from "../parts/widgets.js";

const STEPS_ON_A_PAGE = 100;

export function runPage({ root, signal, query }) {
  const batch = query.get("batch");
  const asked = changed(query, { after: lastCursor(query), order: ["step"], limit: [STEPS_ON_A_PAGE] });
  const body = h("div.page");
  const { element: refusal, attempted } = refusals(signal, "div.toast");
  const outputs = new Map();
  let page;
  root.append(body, refusal);

  const cancel = attempted(async () => {
    await post(`v1/batches/${encodeURIComponent(batch)}/cancel`);
    lookNow();
  });

  // Only on request: the store is asked about every file of every step.
  const checkOutputs = attempted(async () => {
    for (const job of page.data.filter(hasOutput)) {
      if (signal.aborted) return;
      outputs.set(job.id, await readOutput(get, job));
      draw();
    }
  });

  function draw() {
    const jobs = page.data.filter((job) => batch || !job.dry_run);
    const title = query.get("run") ?? (jobs.length ? (jobs[0].run ?? nameOf(jobs[0])) : "Batch");
    const mayCancel = batch && (page.has_more || !jobs.every(isFinished));
    const check = jobs.some(hasOutput) && button("Check the outputs", checkOutputs, { class: "small" });
    const rows = jobs.map((job) => row(job, outputs.get(job.id)));
    const steps = table("steps-of-run", ["Step", "Status", "Result", "Weights moved"], rows);
    const more = pager(page, query, "Earlier", "Later");
    const kind = h(
      "p.chips",
      h("span.muted", batch ? "A batch" : "A training run"),
      batch && h("code.muted", batch),
      ownerLink({ owner: batch ? jobs[0]?.owner : query.get("owner") }),
    );
    document.title = `${title} · ckptforge`;
    update(
      body,
      h(
        "div.heading",
        h("div.titles", h("h1", title), kind),
        mayCancel && button("Cancel the rest", cancel, { class: "danger" }),
      ),
      jobs.length || more
        ? [totals(jobs, more), movementCard(jobs), card("Steps", check, steps, more)]
        : h("div.card", emptyState("No job belongs to it", h("p", h("a", { href: "#/" }, "Show all jobs")))),
    );
  }

  async function look(read) {
    page = await read(`v1/jobs?${asked}`);
    draw();
    return page.data.every(isFinished) ? 10 : 2;
  }

  const lookNow = poll(signal, look, (problem) => update(body, errorNotice(problem)));
}

function totals(jobs, isPartial) {
  const byStatus = [...Map.groupBy(jobs, ({ status }) => status)].sort();
  const written = jobs.filter(hasOutput).reduce((sum, job) => sum + job.progress.bytes_total, 0);
  const pairs = [
    [isPartial ? "Jobs on this page" : "Jobs", String(jobs.length)],
    ...byStatus.map(([status, some]) => [capitalized(status), String(some.length)]),
    ["Written", size(written)],
  ];
  return h("div.card", facts(pairs, "figures"));
}

function movementCard(jobs) {
  const points = jobs
    .filter((job) => job.step !== null && movementOf(job) !== undefined)
    .map((job) => ({ x: job.step, y: movementOf(job), title: `Step ${job.step}: ${share(movementOf(job))}` }));
  const title = "How far the weights moved";
  return (
    points.length > 0 && card(title, "The adapter's change, over the weights that it changes", linePlot(title, points))
  );
}

function row(job, output) {
  const warnings = (job.result?.warnings ?? []).map((warning) => h("li", prose(warning)));
  const moved = movementOf(job);
  return h(
    "tr",
    { "data-key": job.id },
    h("td", h("a.whole-row", { href: `#/jobs/${job.id}` }, job.step === null ? nameOf(job) : `Step ${job.step}`)),
    h("td", statusBadge(job)),
    h(
      "td",
      standing(job),
      output && outputTag(output),
      hasOutput(job) && h("p.muted.mono", job.recipe.output.uri),
      warnings.length > 0 &&
        h("details.warnings", h("summary", counted(warnings.length, "warning")), h("ul", warnings)),
    ),
    h("td.muted", moved !== undefined && share(moved)),
  );
}
