// Composing, previewing and submitting a job.

import { blankDraft, draftFrom, drafts, hasUncheckedText, inView, isBlank } from "../form/drafts.js";
import { editor, settle, VIEWS } from "../form/editor.js";
import { clearFaults, showFaults } from "../form/faults.js";
import { curlCard, launchBar, routeFor } from "../form/launch.js";
import { PRESETS, withPreset } from "../form/presets.js";
import { previewPanel } from "../form/preview.js";
import { loadSchema, shortForm } from "../form/schema.js";
import { batchAddress } from "../lib/address.js";
import { idempotency, post } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { parseJob } from "../lib/jobs.js";
import { exactCopy } from "../lib/json.js";
import { poll } from "../lib/poll.js";
import { refusals } from "../parts/refusals.js";
import { button, errorNotice } from "../parts/widgets.js";

export function newJobPage({ root, signal, query }) {
  document.title = "New job · ckptforge";
  const { hash } = location;

  async function load(read) {
    const schema = await loadSchema(read);
    const from = query.get("from") ?? "";
    const kept = drafts.find(from);
    const origin = kept?.origin ?? from;
    const path = `v1/jobs/${encodeURIComponent(origin)}`;
    const original = origin ? draftFrom(await read(path, { parse: parseJob })) : blankDraft();
    if (location.hash !== hash) return; // the user has left, and the event that says so is on its way
    history.replaceState(null, "", origin ? `#/new?from=${origin}` : "#/new");
    const { choosePreset, remark } = compose(root, signal, schema, kept, original);
    if (kept && !isBlank(kept)) remark("This is the draft that you left here.");
    else if (origin) remark(copyOf(original));
    if (Object.hasOwn(PRESETS, query.get("preset"))) choosePreset(query.get("preset"));
  }

  poll(signal, load, (problem) => update(root, errorNotice(problem)));
}

function copyOf({ origin, isFromHook }) {
  const caveat = " It reads the run's own checkpoint, without what the hook took from the live model.";
  return ["A copy of ", h("a.mono", { href: `#/jobs/${origin}` }, origin), ".", isFromHook && caveat];
}

/** `original` is what the form would hold if nothing had been `kept`. */
function compose(root, signal, schema, kept, original) {
  const [choices, note, form, curl] = Array.from({ length: 4 }, () => h("div.stack"));
  const launch = h("div.card.launch");
  const refusal = refusals(signal, "div", isMarkedInForm);
  const preview = previewPanel(signal, (fault) => showFaults(form, [fault]));
  let draft = kept ?? exactCopy(original);
  let doing;

  function draw() {
    draft.request = { recipe: {}, ...shortForm(schema, draft.request) };
    update(choices, heading(draft, showView), presets(draft, choosePreset));
    form.replaceChildren(...editor(schema, draft, changed).flat());
    drawResults();
  }

  function drawResults() {
    const request = hasUncheckedText(draft) ? undefined : shortForm(schema, draft.request);
    update(launch, launchBar(draft, doing, actions));
    update(curl, curlCard(request, actions.check));
    preview.compareWith(request && (request.recipe ?? {}));
  }

  function changed() {
    draft.submission = undefined;
    drafts.keep(draft);
    note.querySelector(".undo")?.remove(); // it would now undo this change too
    drawResults();
  }

  function remark(text, action = button("Start afresh", startAfresh, { class: "small" })) {
    update(note, h("div.notice.with-action", h("p", text), action));
  }

  function become(other) {
    draft = other;
    refusal.clear();
    update(note);
    draw();
    changed();
  }

  function becomeUndoably(other, text) {
    const before = draft;
    const undo = () => become(before);
    become(other);
    remark(text, button("Undo", undo, { class: "small undo" }));
  }

  const startAfresh = () => becomeUndoably(exactCopy(original), "The form is as it began.");

  function isMarkedInForm({ faults }) {
    const discard = () => becomeUndoably({ ...draft, text: undefined }, "The typed changes are discarded.");
    if (faults.length && hasUncheckedText(draft)) {
      remark("The text is kept as you typed it.", button("Discard the typed changes", discard, { class: "small" }));
    }
    return faults.length > 0 && !showFaults(form, faults).length;
  }

  /** Makes an action that runs on the request as it stands, one at a time, and shows whatever the service refuses. */
  const attempt = (activity, action) =>
    refusal.attempted(async (argument) => {
      const repeated = form.querySelector(".row:has(.repeated) input");
      if (doing || repeated) return repeated?.focus();
      doing = activity;
      clearFaults(form);
      drawResults();
      try {
        await action(await settle(schema, draft), argument);
      } finally {
        doing = undefined;
        drawResults();
      }
    });

  const showView = attempt("Checking…", ({ recipe }, view) => become(inView(draft, view, recipe)));

  const choosePreset = attempt("Checking…", (request, preset) => {
    const [recipe, added] = withPreset(request.recipe, preset, draft.added);
    const other = { ...draft, preset, added, text: undefined, request: { ...request, recipe } };
    becomeUndoably(other, `Filled in for “${PRESETS[preset].title}”.`);
  });

  const actions = {
    check: attempt("Checking…", () => {}),
    preview: attempt("Asking for a preview…", async (request) => {
      draft.previews.push(await preview.start(request));
      drafts.keep(draft);
    }),
    run: attempt("Submitting…", async (request) => {
      const { hash } = location;
      draft.submission ??= idempotency();
      drafts.keep(draft);
      const sent = { body: JSON.stringify(request), headers: draft.submission };
      const { id, jobs } = await post(routeFor(request.recipe), sent);
      drafts.drop(draft);
      if (location.hash === hash) location.hash = jobs ? batchAddress(id) : `#/jobs/${id}`;
    }),
  };

  form.oninput = ({ target }) => clearFaults(target.closest(".field") ?? target);
  const results = h("div.stack.results", launch, refusal.element, preview.elements, curl);
  root.append(choices, note, h("div.columns", form, results));
  draw();
  return { choosePreset, remark };
}

function heading(draft, show) {
  const tabs = VIEWS.map((view) => button(view, () => show(view), { "aria-pressed": String(draft.view === view) }));
  return h("div.heading", h("h1", "New job"), h("div.tabs", { role: "group", "aria-label": "View" }, tabs));
}

function presets(draft, choose) {
  const choices = Object.entries(PRESETS).map(([name, { title, summary }]) => {
    const attributes = { class: "preset", "aria-pressed": String(draft.preset === name) };
    return button([h("strong", title), h("span.muted", summary)], () => choose(name), attributes);
  });
  return h("div.presets", { role: "group", "aria-label": "Presets" }, choices);
}
