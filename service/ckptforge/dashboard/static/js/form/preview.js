// Starts a dry run, and shows its plan and whether the form has moved on.

import { post } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { isFinished } from "../lib/jobs.js";
import { poll } from "../lib/poll.js";
import { figures, fileNamesCard } from "../parts/outcome.js";
import { pipeline, stepAtFault } from "../parts/pipeline.js";
import { progressBar, waitingReason } from "../parts/progress.js";
import { card, errorNotice, prose, warningsNotice } from "../parts/widgets.js";

/** `onFault` gets the complaint of a preview that has failed, where that is about one part of the current request. */
export function previewPanel(signal, onFault) {
  const [note, plan] = [h("div.stack"), h("div.stack.preview")];
  let following = new AbortController();
  let previewed, current;
  const isStale = () => previewed !== undefined && previewed !== current;

  /** Takes the recipe as it now stands, or nothing if that is not known. */
  function compareWith(recipe) {
    current = JSON.stringify(recipe);
    plan.toggleAttribute("data-stale", isStale());
    const message = "The recipe has changed since this preview.";
    update(note, isStale() && h("div.notice.warning", { role: "status" }, message));
  }

  /** Returns the dry run's id. It has neither device nor webhook: a plan needs no GPU, and nobody is told of it. */
  async function start({ recipe, metadata, timeout_seconds }) {
    const body = JSON.stringify({ recipe, metadata, timeout_seconds, dry_run: true });
    const { id } = await post("v1/jobs", { body });
    following.abort();
    following = new AbortController();
    previewed = JSON.stringify(recipe);
    update(plan, h("div.notice", "Starting…"));
    plan.scrollIntoView({ block: "nearest" });

    async function look(read) {
      const job = await read(`v1/jobs/${id}`);
      update(plan, view(job, recipe));
      const pointer = job.status === "failed" && !isStale() && pointerOf(job.error);
      if (pointer) onFault({ pointer, detail: job.error.message });
      return isFinished(job) ? undefined : job.waiting_reason ? 2 : 0.4;
    }
    poll(AbortSignal.any([signal, following.signal]), look, (problem) => update(plan, errorNotice(problem)));
    return id;
  }

  return { elements: [note, plan], compareWith, start };
}

function pointerOf(error) {
  const index = stepAtFault(error);
  return index === undefined ? error.code === "output_exists" && "/recipe/output/uri" : `/recipe/steps/${index}`;
}

function view(job, recipe) {
  const { status, result, error } = job;
  if (status === "failed") return errorNotice(error);
  if (status === "running") return h("div.card.padded", progressBar(job));
  if (!result) {
    const message = status === "queued" ? waitingReason(job) : "The preview was canceled.";
    return h("div.notice", { role: "status" }, prose(message));
  }
  return [
    figures(result),
    warningsNotice(result.warnings),
    card("Plan", h("a", { href: `#/jobs/${job.id}` }, "Open"), pipeline(recipe, result)),
    fileNamesCard("Files to write", result),
  ];
}
