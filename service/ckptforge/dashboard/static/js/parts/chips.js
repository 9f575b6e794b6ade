// Links from a job to its likes: the same run, batch, owner or label.

import { batchAddress, runAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { usersLabels } from "../lib/jobs.js";

const filterLink = (name, value, text, title) =>
  h("a.chip", { href: `#/?${new URLSearchParams({ [name]: value })}`, title }, text);

export function runLinks(job) {
  const step = job.step !== null && `step ${job.step}`;
  const link = (href, ...words) =>
    h("a.chip.run", { href, title: "Show every step" }, words.filter(Boolean).join(" · "));
  if (job.run === null && !job.batch) return step && h("span.chip", step);
  return job.run === null ? link(batchAddress(job.batch), "batch", step) : link(runAddress(job), job.run, step);
}

export const ownerLink = ({ owner }) => owner && filterLink("owner", owner, `by ${owner}`, "Show this owner's jobs");

/** Less those that the link to the run shows. */
export function labelLinks(job) {
  const isShown = ([key]) => key === "run" || (key === "step" && job.step !== null);
  return usersLabels(job)
    .filter((label) => !isShown(label))
    .map(([key, value]) => {
      const text = typeof value === "string" ? value : JSON.stringify(value);
      return filterLink(`metadata.${key}`, text, `${key}=${text}`, "Show the jobs with this label");
    });
}
