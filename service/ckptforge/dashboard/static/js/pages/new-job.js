// Composing, previewing and submitting a job.

import { editor, settle, VIEWS } from "../form/editor.js";
import { clearFaults, showFaults } from "../form/faults.js";
import { PRESETS, withPreset } from "../form/presets.js";
import { followPreview } from "../form/preview.js";
import { loadSchema, shortForm } from "../form/schema.js";
import { apiKey, idempotency, post, Problem } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { parseExactly } from "../lib/json.js";
import { poll } from "../lib/poll.js";
import { curlCommand } from "../lib/snippets.js";
import { stepAtFault } from "../parts/pipeline.js";
import { button, card, codeBlock, copyButton, errorNotice } from "../parts/widgets.js";

// It outlives the page, so that a look at the jobs or a prompt for the key loses nothing.
let draft = { request: { recipe: {} }, view: "Form" };

export function newJobPage({ root, signal, query }) {
  document.title = "New job · ckptforge";

  async function load(read) {
    const schema = await loadSchema(read);
    const [from, preset] = [query.get("from"), query.get("preset")];
    if (from) draft = draftFrom(await read(`v1/jobs/${encodeURIComponent(from)}`, { parse: parseExactly }));
    if (Object.hasOwn(PRESETS, preset)) choosePreset(preset);
    history.replaceState(null, "", "#/new");
    compose(root, signal, schema);
  }

  poll(signal, load, (problem) => update(root, errorNotice(problem)));
}

function draftFrom({ id, recipe, device, timeout_seconds, metadata }) {
  recipe.output.uri = recipe.output.uri.replaceAll(id, "{job_id}");
  return {
    request: { recipe, device, metadata, timeout_seconds: Number(JSON.stringify(timeout_seconds)) },
    view: "Form",
  };
}

function choosePreset(preset) {
  Object.assign(draft, { preset, text: undefined });
  draft.request.recipe = withPreset(draft.request.recipe ?? {}, preset);
}

function compose(root, signal, schema) {
  const [choices, form, refusal, curl] = Array.from({ length: 4 }, () => h("div.stack"));
  const panel = h("div.stack.preview");
  let preview = new AbortController();
  let submission, isBusy;

  function draw() {
    draft.request = { recipe: {}, ...shortForm(schema, draft.request) };
    const presets = Object.entries(PRESETS).map(([name, { title, summary }]) => {
      const attributes = { class: "preset", "aria-pressed": String(draft.preset === name) };
      return button([h("strong", title), h("span.muted", summary)], () => startFrom(name), attributes);
    });
    const tabs = VIEWS.map((view) => button(view, () => show(view), { "aria-pressed": String(draft.view === view) }));
    update(
      choices,
      h("div.heading", h("h1", "New job"), h("div.tabs", { role: "group", "aria-label": "View" }, tabs)),
      h("div.presets", { role: "group", "aria-label": "Presets" }, presets),
    );
    form.replaceChildren(...editor(schema, draft, changed).flat());
    drawCurl();
  }

  function drawCurl() {
    const command = curlCommand(
      new URL("v1/jobs", location).href,
      shortForm(schema, draft.request),
      apiKey.get() !== null,
    );
    const check = button("Check the text", () => attempt(), { class: "small" });
    const current = card(
      "The same request with curl",
      copyButton(command, "the curl command"),
      codeBlock(command, "The curl command"),
    );
    const pending = card(
      "The same request with curl",
      check,
      h("p.padded.muted", "It appears once the text has been checked."),
    );
    update(curl, draft.text === undefined ? current : pending);
  }

  function changed() {
    submission = undefined;
    panel.dataset.stale = "";
    drawCurl();
  }

  function startFrom(preset) {
    choosePreset(preset);
    update(refusal);
    changed();
    draw();
  }

  const show = (view) =>
    attempt(() => {
      draft.view = view;
      draw();
    });

  /** Runs `action` on the request as it stands, and shows whatever the service refuses. */
  async function attempt(action) {
    if (isBusy) return;
    isBusy = true;
    clearFaults(form);
    update(refusal);
    try {
      const request = await settle(schema, draft);
      drawCurl();
      await action?.({ recipe: {}, ...request });
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
      if (showFaults(form, problem.faults).length || !problem.faults.length) refuse(problem);
    } finally {
      isBusy = false;
    }
  }

  function refuse(problem) {
    const discard = () => {
      draft.text = undefined;
      show(draft.view);
    };
    update(refusal, errorNotice(problem), draft.text !== undefined && button("Discard the typed changes", discard));
    refusal.scrollIntoView({ block: "nearest" });
  }

  async function startPreview({ recipe }) {
    // Without the device and the webhook: a plan needs no GPU, and nobody should be told of it.
    const { id } = await post("v1/jobs", { body: JSON.stringify({ recipe, dry_run: true }) });
    preview.abort();
    preview = new AbortController();
    delete panel.dataset.stale;
    update(panel, h("div.notice", "Starting…"));
    panel.scrollIntoView({ block: "nearest" });
    followPreview({ panel, signal: AbortSignal.any([signal, preview.signal]), id, recipe, onFailed });
  }

  function onFailed(error) {
    const index = stepAtFault(error);
    const pointer = index === undefined ? error.code === "output_exists" && "output/uri" : `steps/${index}`;
    if (!pointer || "stale" in panel.dataset) return;
    showFaults(form, [{ pointer: `/recipe/${pointer}`, detail: error.message }]);
  }

  async function run(request) {
    submission ??= idempotency();
    const { id } = await post("v1/jobs", { body: JSON.stringify(request), headers: submission });
    location.hash = `#/jobs/${id}`;
  }

  form.oninput = ({ target }) => clearFaults(target.closest(".field") ?? target);
  const launch = h(
    "div.card.launch",
    h("p.muted", "A preview writes nothing."),
    button("Preview", () => attempt(startPreview)),
    button("Run job", () => attempt(run), { class: "primary" }),
  );
  root.append(choices, h("div.columns", form, h("div.stack.results", launch, refusal, panel, curl)));
  draw();
}
