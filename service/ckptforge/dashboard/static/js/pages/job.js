// One job: what it does, how far it is, and what came of it.

import { loadSchema, shortForm } from "../form/schema.js";
import { batchAddress } from "../lib/address.js";
import { get, idempotency, post } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { clock, duration, moment } from "../lib/format.js";
import { hasOutput, hasOwnPlace, hasSpentItsCopy, isFinished, nameOf, parseJob, silenceOf } from "../lib/jobs.js";
import { poll } from "../lib/poll.js";
import { loadingCode } from "../lib/snippets.js";
import { toYaml } from "../lib/yaml.js";
import { labelLinks, ownerLink, runLinks } from "../parts/chips.js";
import { figures, fileNamesCard, filesCard, modulesCard } from "../parts/outcome.js";
import { askToDelete, askToReplace, askToShare, outputBar, readOutput } from "../parts/output.js";
import { pipeline } from "../parts/pipeline.js";
import { progressBar, waitingReason } from "../parts/progress.js";
import { refusals } from "../parts/refusals.js";
import { shardsCard } from "../parts/shards.js";
import {
  button,
  card,
  codeBlock,
  copyButton,
  errorNotice,
  facts,
  prose,
  statusBadge,
  warningsNotice,
} from "../parts/widgets.js";

export function jobPage({ root, signal, id }) {
  const path = `v1/jobs/${id}`;
  const body = h("div.page");
  const { element: refusal, attempted } = refusals(signal, "div.toast");
  const known = { events: [] }; // then also the job, its short recipe, its shards and the state of its output
  const retryOnce = idempotency();
  root.append(body, refusal);

  async function retry() {
    const next = await post(`${path}/retry`, { headers: retryOnce });
    if (!signal.aborted) location.hash = `#/jobs/${next.id}`;
  }

  const actions = {
    cancel: attempted(async () => {
      await post(`${path}/cancel`);
      lookNow();
    }),
    retry: attempted(() => (mayReplace(known.job) ? askToReplace(signal, known.job, retry) : retry())),
    download: attempted(async (name) => {
      const link = await get(`${path}/links/${name.split("/").map(encodeURIComponent).join("/")}`);
      h("a", { href: `.${link.url}`, download: "" }).click();
    }),
    share: () => askToShare(signal, known.job, lookNow),
    delete: () => askToDelete(signal, known.job, lookNow),
  };

  async function look(read) {
    const [schema, job] = await Promise.all([loadSchema(read), read(path, { parse: parseJob })]);
    for (let more = true; more;) {
      const page = await read(`${path}/events?limit=1000&after=${known.events.at(-1)?.number ?? 0}`);
      known.events.push(...page.data);
      more = page.has_more;
    }
    const shards = job.workers.length ? (await read(`${path}/shards`)).data : [];
    Object.assign(known, { job, shards, recipe: shortForm(schema.properties.recipe, job.recipe) });
    document.title = `${nameOf(job)} · ${job.status} · ckptforge`;
    update(body, view(known, actions));
    if (hasOutput(job)) {
      known.output = await readOutput(read, job); // last, since a store may be slow
      update(body, view(known, actions));
    }
    return isFinished(job) ? 15 : 1; // a webhook's events come after the end, and the output may go
  }

  const lookNow = poll(signal, look, (problem) => {
    document.title = "No such job · ckptforge";
    update(body, errorNotice(problem), h("p", h("a", { href: "#/" }, "Show all jobs")));
  });
}

const mayReplace = (job) => !job.dry_run && job.recipe.output.if_exists === "replace" && !hasOwnPlace(job);

function view({ job, recipe, events, shards, output }, actions) {
  const { result, error } = job;
  const isThere = output?.state === "present";
  const names = job.dry_run ? "Files to write" : output && !isThere && "Files that it wrote";
  return [
    heading(job, output, actions),
    !isFinished(job) && underWay(job, actions),
    job.status === "canceled" && h("div.notice", "Canceled. Nothing was published."),
    job.status === "failed" && errorNotice(error),
    output && outputBar(output, actions),
    result && [figures(result), warningsNotice(result.warnings)],
    h(
      "div.columns",
      h(
        "div.stack",
        card("Recipe", copyButton(toYaml(recipe), "the recipe as YAML"), pipeline(recipe, result, error)),
        result && names && fileNamesCard(names, result),
        isThere && [filesCard(result, actions.download), loadingCard(job)],
        shardsCard(shards),
      ),
      h("div.stack", result && modulesCard(result.model), eventsCard(events), detailsCard(job)),
    ),
  ];
}

function heading(job, output, actions) {
  const edit = h("a.button", { href: `#/new?from=${job.id}` }, job.dry_run ? "Edit and run" : "Edit and run again");
  // Into a place that is taken, the same request would fail, or replace a model.
  const hasRoom = !hasOutput(job) || hasOwnPlace(job) || output?.state === "gone";
  const canRepeat = isFinished(job) && hasRoom && !hasSpentItsCopy(job);
  const again = job.status !== "succeeded" ? "Retry" : job.dry_run ? "Preview again" : "Run again";
  const chips = [job.dry_run && h("span.tag", "Preview"), runLinks(job), ownerLink(job), labelLinks(job)];
  return h(
    "div.heading",
    h(
      "div.titles",
      h("div.title", h("h1", nameOf(job)), h("span", { role: "status" }, statusBadge(job))),
      h("p.chips", h("code.muted", job.id), chips),
    ),
    h("div.actions", canRepeat && button(again, actions.retry), edit),
  );
}

/** Cancel has a place of its own, where no other button ever turns up. */
function underWay(job, actions) {
  const hope = h("p.muted", "If it has died, the job is tried again once its lease has run out.");
  return h(
    "div.card.padded.under-way",
    h(
      "div",
      job.status === "running" ? progressBar(job) : h("p", prose(waitingReason(job))),
      silenceOf(job) > 0 && hope,
    ),
    button("Cancel job", actions.cancel, { class: "danger", disabled: job.cancel_requested }),
  );
}

function loadingCard(job) {
  const ways = Object.entries(loadingCode(job)).map(([library, code]) =>
    h(
      "div.snippet",
      h("p.muted", `With ${library}`),
      copyButton(code, `the code for ${library}`),
      codeBlock(code, `Code for ${library}`),
    ),
  );
  return card("Load the result", null, ways);
}

function eventsCard(events) {
  const rows = events.map(({ number, time, type, message }) =>
    h(
      "li",
      { "data-key": number, "data-type": type },
      h("time.muted", { datetime: time, title: moment(time) }, clock(time)),
      h("p", prose(message)),
    ),
  );
  return card("Events", null, h("ol.events", rows));
}

function detailsCard(job) {
  const pairs = [
    ["Created", moment(job.created_at)],
    ["Finished", job.finished_at && moment(job.finished_at)],
    job.workers.length > 1 ? ["Workers", job.workers.join(", ")] : ["Worker", job.worker],
    ["Device", job.device],
    ["Attempt", job.attempt > 0 && String(job.attempt)],
    ["Timeout", duration(job.timeout_seconds)],
    ["Retry of", job.retry_of && h("a.mono", { href: `#/jobs/${job.retry_of}` }, job.retry_of)],
    ["Batch", job.batch && h("a.mono", { href: batchAddress(job.batch) }, job.batch)],
  ];
  return card("Details", null, facts(pairs));
}
