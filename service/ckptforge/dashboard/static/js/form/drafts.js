// Requests that have not been sent yet. They belong to the tab and outlast a reload.
//
// A draft is {origin, isFromHook, request, view, text, isChecked, typed, preset, added, previews, submission}. `origin`
// is the job that it was copied from, or empty: each origin has its own draft, so nothing of one turns up in another's
// form. `text` is the recipe as it was typed, and `isChecked` says that `request` has caught up with it. `typed` has
// the last text of each view, with the recipe that it meant. `added` is what the preset put in.

import { hasOutput, hasSpentItsCopy, usersLabels } from "../lib/jobs.js";
import { isSame, parseExactly } from "../lib/json.js";

const NAME = "ckptforge.drafts";

const kept = () => parseExactly(sessionStorage.getItem(NAME) ?? "[]");
const besides = ({ origin }) => kept().filter((other) => other.origin !== origin);

export const drafts = {
  /** A preview's id leads back to the draft that it was made from. */
  find: (id) => kept().find(({ origin, previews }) => origin === id || previews.includes(id)),
  keep: (draft) => sessionStorage.setItem(NAME, JSON.stringify([...besides(draft), draft])),
  drop: (draft) => sessionStorage.setItem(NAME, JSON.stringify(besides(draft))),
  dropAll: () => sessionStorage.removeItem(NAME),
};

export const blankDraft = () => ({ origin: "", request: { recipe: {} }, view: "Form", previews: [] });

/** Leave to replace is not copied from a job that has written a model, since that is what it would now destroy. */
export function draftFrom(job) {
  const isFromHook = Boolean(hasSpentItsCopy(job) && job.recipe.training?.checkpoint);
  const { id, recipe, device, timeout_seconds, metadata } = isFromHook ? fromItsCheckpoint(job) : job;
  recipe.output.uri = recipe.output.uri.replaceAll(id, "{job_id}");
  if (hasOutput(job) || isFromHook) delete recipe.output.if_exists;
  return { ...blankDraft(), origin: id, isFromHook, request: { recipe, device, metadata, timeout_seconds } };
}

/** A hook's job as a person would submit it: from where the run saved, and with no claim to be that run's own. */
function fromItsCheckpoint(job) {
  const { training, ...recipe } = job.recipe;
  const isCopy = (key, value) => key === "uri" && value?.startsWith?.(`${job.temporary_copy}/`);
  const text = JSON.stringify(recipe, (key, value) => (isCopy(key, value) ? training.checkpoint : value));
  return { ...job, recipe: parseExactly(text), metadata: Object.fromEntries(usersLabels(job)) };
}

/** A text comes back as it was typed, comments and all, unless the recipe has changed in another view. */
export function inView(draft, view, recipe) {
  const meaning = JSON.stringify(recipe);
  const typed = { ...draft.typed, [draft.view]: { text: draft.text, meaning } };
  return { ...draft, view, typed, text: typed[view]?.meaning === meaning ? typed[view].text : undefined };
}

export const isBlank = ({ request, text }) => !text && isSame(request, blankDraft().request);

export const hasUncheckedText = (draft) => draft.text !== undefined && !draft.isChecked;
