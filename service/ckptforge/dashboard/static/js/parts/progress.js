// A running job's bar, with speed and time left worked out from successive polls.

import { h } from "../lib/dom.js";
import { capitalized, duration, size } from "../lib/format.js";

const WINDOW_SECONDS = 15;
const SHORTEST_SECONDS = 0.5;
const samplesByAttempt = new Map();

function bytesPerSecond(job) {
  const [attempt, now] = [`${job.id}/${job.attempt}`, performance.now() / 1000];
  for (const [key, samples] of samplesByAttempt) {
    const recent = samples.filter(({ time }) => now - time < WINDOW_SECONDS);
    if (recent.length) samplesByAttempt.set(key, recent);
    else samplesByAttempt.delete(key);
  }
  const samples = [...(samplesByAttempt.get(attempt) ?? []), { time: now, done: job.progress.bytes_done }];
  samplesByAttempt.set(attempt, samples);
  const seconds = now - samples[0].time;
  return seconds < SHORTEST_SECONDS ? 0 : (job.progress.bytes_done - samples[0].done) / seconds;
}

export function progressBar(job) {
  const { bytes_done: done, bytes_total: total } = job.progress;
  const speed = job.phase === "writing" ? bytesPerSecond(job) : 0;
  const phase = capitalized(job.phase ?? "running");
  const secondsLeft = Math.ceil((total - done) / speed);
  const left = secondsLeft < 10 ? `${secondsLeft} s` : duration(secondsLeft);
  return h(
    "div.progress",
    h(
      "p",
      h("span", total ? `${phase} ${Math.floor((100 * done) / total)}%` : phase),
      speed > 0 && h("span", `${left} left`),
    ),
    h("progress", { "aria-label": "Progress", max: total || null, value: total ? done : null }),
    total > 0 && h("p.muted", h("span", `${size(done)} of ${size(total)}`), speed > 0 && h("span", `${size(speed)}/s`)),
  );
}

export const waitingReason = (job) => job.waiting_reason ?? "Waiting for its turn.";
