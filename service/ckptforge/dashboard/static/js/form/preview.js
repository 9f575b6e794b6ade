// Follows a dry run and shows its plan.

import { isFinished } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { poll } from "../lib/poll.js";
import { figures, filesCard } from "../parts/outcome.js";
import { pipeline } from "../parts/pipeline.js";
import { waitingReason } from "../parts/progress.js";
import { card, errorNotice, prose, warningsNotice } from "../parts/widgets.js";

export function followPreview({ panel, signal, id, recipe, onFailed }) {
  async function look(read) {
    const job = await read(`v1/jobs/${id}`);
    update(panel, view(job, recipe));
    if (job.status === "failed") onFailed(job.error);
    return isFinished(job) ? undefined : job.waiting_reason ? 2 : 0.4;
  }
  poll(signal, look, (problem) => update(panel, errorNotice(problem)));
}

function view(job, recipe) {
  const { status, result, error } = job;
  if (status === "failed") return errorNotice(error);
  if (!result) {
    const messages = {
      queued: waitingReason(job),
      running: "Reading the checkpoint…",
      canceled: "The preview was canceled.",
    };
    return h("div.notice", { role: "status" }, prose(messages[status]));
  }
  return [
    figures(result),
    warningsNotice(result.warnings),
    card("Plan", h("a", { href: `#/jobs/${job.id}` }, "Open"), pipeline(recipe, result)),
    filesCard(result),
  ];
}
