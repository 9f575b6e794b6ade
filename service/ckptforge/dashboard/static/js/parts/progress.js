// How far a running job is, and why a queued one waits.

import { h } from "../lib/dom.js";
import { capitalized, size, wholeDuration } from "../lib/format.js";
import { silenceOf } from "../lib/jobs.js";

export function progressBar(job) {
  const { bytes_done: done, bytes_total: total } = job.progress;
  const [phase, share] = phaseOf(job);
  const silence = silenceOf(job);
  const left = !silence && job.seconds_left;
  const hasShare = share !== undefined;
  return h(
    "div.progress",
    { "data-silent": silence > 0 },
    h(
      "p",
      h("span", hasShare ? `${phase} ${Math.floor(100 * share)}%` : phase),
      left > 0 && h("span", `${wholeDuration(left)} left`),
    ),
    h("progress", { "aria-label": "Progress", value: hasShare ? share : silence > 0 && 0 }),
    silence > 0 && h("p.silence", `No word from its worker for ${wholeDuration(silence)}.`),
    total > 0 &&
      h(
        "p.muted",
        h("span", `${size(done)} of ${size(total)}`),
        left > 0 && h("span", `${size((total - done) / left)}/s`),
      ),
  );
}

/** Its name, and the share that is done if that is known. Once every file is open, the rest of reading is planning. */
function phaseOf({ phase, progress: { bytes_done: done, bytes_total: total, share_read: read } }) {
  if (phase === "reading") return read === 1 ? ["Planning"] : ["Reading", read ?? undefined];
  return [capitalized(phase ?? "running"), total ? done / total : undefined];
}

export const waitingReason = (job) => job.waiting_reason ?? "Waiting for its turn.";
