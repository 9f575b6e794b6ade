// What every page wants to know of a job.

import { secondsSince } from "./api.js";
import { parseExactly } from "./json.js";
import { shortName } from "./locations.js";

const LONGEST_SILENCE_SECONDS = 5; // a job's worker reports twice a second

const withSpelling = (job, exact) => ({ ...job, recipe: exact.recipe, metadata: exact.metadata });

/** The numbers in the recipe and the labels keep their spelling. */
export const parseJob = (text) => withSpelling(JSON.parse(text), parseExactly(text));

export function parseJobs(text) {
  const [page, exact] = [JSON.parse(text), parseExactly(text)];
  return { ...page, data: page.data.map((job, index) => withSpelling(job, exact.data[index])) };
}

export const isFinished = (job) => !["queued", "running"].includes(job.status);

export const hasOutput = (job) => job.status === "succeeded" && !job.dry_run;

/** Whether `{job_id}` gives each job from this request a place of its own. */
export const hasOwnPlace = (job) => job.recipe.output.uri.includes(job.id);

/** Whether the service has removed the held or staged copy that the job read. */
export const hasSpentItsCopy = (job) => job.temporary_copy && (hasOutput(job) || job.error?.code === "superseded");

/** What was trained: many adapters share one base, and a hook's job reads a copy whose name says nothing. */
export function nameOf({ recipe: { training, steps, source } }) {
  const adapter = steps.findLast(({ op, adapter }) => op === "merge_lora" && adapter)?.adapter;
  return shortName(training?.checkpoint ?? (adapter ?? source).uri);
}

/** As [key, value], without the one by which a training hook finds its own job. */
export const usersLabels = ({ metadata, recipe }) =>
  Object.entries(metadata).filter(([key]) => key !== "save" || !recipe.training);

/** For how many seconds a running job's worker has not reported, if that is too long. Otherwise 0. */
export function silenceOf(job) {
  const seconds = job.heard_at ? secondsSince(job.heard_at) : 0;
  return seconds > LONGEST_SILENCE_SECONDS ? seconds : 0;
}

/** The size of a merge's change to the weights over their own size, where the manifest has it. */
export const movementOf = (job) =>
  job.result?.steps.findLast(({ details }) => "relative_change" in details)?.details.relative_change;
